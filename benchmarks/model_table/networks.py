"""The table's float networks, with seeded weights."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from .recent import RECENT

# The last norm of a residual branch in torchvision's ResNets, or in a block of this file.
_BRANCH_ENDS = {"BasicBlock": "bn2", "Bottleneck": "bn3", "_Residual": "last.1"}


def _unit(inputs: int, outputs: int, size: int, stride: int = 1, act: type = nn.ReLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


class UNet(nn.Module):
    """Four halvings, undone by transposed convolutions, with the skips concatenated."""

    def __init__(self, width: int = 32, classes: int = 2):
        super().__init__()
        widths = [width << level for level in range(5)]

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_unit(inputs, outputs, 3), _unit(outputs, outputs, 3))

        self.down = nn.ModuleList(map(pair, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(pair(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def _silu_unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return _unit(inputs, outputs, size, stride, nn.SiLU)


class _Residual(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first, self.last = _silu_unit(width, width, 3), _silu_unit(width, width, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.last(self.first(x))


class _PartialStage(nn.Module):
    """Splits the channels, runs blocks on one half, and joins every result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False):
        super().__init__()
        half = outputs // 2
        self.enter = _silu_unit(inputs, outputs, 1)
        self.blocks = nn.ModuleList(
            _Residual(half) if residual else nn.Sequential(*_Residual(half).children())
            for _ in range(depth)
        )
        self.leave = _silu_unit((2 + depth) * half, outputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Yolo(nn.Module):
    """Shaped like YOLOv8s. It ends at the three maps of boxes and classes, before decoding."""

    def __init__(self, width: int = 32, classes: int = 80):
        super().__init__()
        a, b, c, d = (width << level for level in range(1, 5))

        def stage(outputs: int, depth: int) -> nn.Module:
            halve = _silu_unit(outputs // 2, outputs, 3, 2)
            return nn.Sequential(halve, _PartialStage(outputs, outputs, depth, residual=True))

        def heads(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    _silu_unit(inputs, hidden, 3),
                    _silu_unit(hidden, hidden, 3),
                    nn.Conv2d(hidden, outputs, 1),
                )
                for inputs in (b, c, d)
            )

        self.stem = nn.Sequential(_silu_unit(3, width, 3, 2), stage(a, 1))
        self.stages = nn.ModuleList([stage(b, 2), stage(c, 2), stage(d, 1)])
        self.before_pools, self.after_pools = _silu_unit(d, c, 1), _silu_unit(4 * c, d, 1)
        self.up = nn.ModuleList([_PartialStage(d + c, c), _PartialStage(c + b, b)])
        self.halve = nn.ModuleList([_silu_unit(b, b, 3, 2), _silu_unit(c, c, 3, 2)])
        self.down = nn.ModuleList([_PartialStage(b + c, c), _PartialStage(c + d, d)])
        self.boxes, self.classes = heads(a, 64), heads(b, classes)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, maps = self.stem(x), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        pooled = [self.before_pools(x)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        maps[2] = self.after_pools(torch.cat(pooled, 1))
        for level, stage in zip((1, 0), self.up, strict=True):
            doubled = functional.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = stage(torch.cat([doubled, maps[level]], 1))
        for level, halve, stage in zip((1, 2), self.halve, self.down, strict=True):
            maps[level] = stage(torch.cat([halve(maps[level - 1]), maps[level]], 1))
        branches = zip(maps, self.boxes, self.classes, strict=True)
        return tuple(torch.cat([boxes(x), classes(x)], 1) for x, boxes, classes in branches)


class CenterNet(nn.Module):
    """Three depthwise transposed convolutions, then heads for heat, size and offset."""

    def __init__(self, backbone: nn.Module, widths: Sequence[int] = (512, 256, 128, 64)):
        super().__init__()
        layers = [backbone]
        for inputs, width in itertools.pairwise(widths):
            double = nn.ConvTranspose2d(width, width, 4, 2, 1, groups=width, bias=False)
            layers += [_unit(inputs, width, 3), double, nn.BatchNorm2d(width), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, 1, 1), nn.ReLU(), nn.Conv2d(width, outputs, 1))
            for outputs in (80, 2, 2)
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.body(x)
        heat, size, offset = (head(features) for head in self.heads)
        return heat.sigmoid(), size, offset


def architecture(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name in RECENT:
        return RECENT[name]()
    if name in ("unet", "yolo"):
        return UNet() if name == "unet" else Yolo()
    from torchvision.models import get_model

    if name == "centernet":
        return CenterNet(nn.Sequential(*list(get_model("resnet18").children())[:-2]))
    if name == "inception_v3":
        return get_model(name, aux_logits=False, init_weights=False)
    return get_model(name)


@torch.no_grad()
def condition(network: nn.Module, images: torch.Tensor) -> nn.Module:
    """Makes a seeded network tell images apart, and not amplify rounding, as a trained one does.

    Each norm takes its statistics from `images`. A deep random network is chaotic unless most
    of its activations pass and its residual branches are weak.
    """
    torch.manual_seed(0)
    network.eval()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.6, 1.0)
            module.bias.uniform_(0.8, 1.4)
            module.train().momentum = 1.0
        elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            if module.weight.dim() == 4:  # mostly the same at each tap, which smooths noise away
                module.weight.lerp_(module.weight[..., :1, :1].clone(), 0.7)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
    for module in network.modules():
        norms = [norm for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)]
        if type(module).__name__ in _BRANCH_ENDS and "ultralytics" not in module.__module__:
            norms = [module.get_submodule(_BRANCH_ENDS[type(module).__name__])]
        elif not getattr(module, "use_res_connect", False):
            continue
        norms[-1].weight *= 0.3
        norms[-1].bias.normal_(0, 0.1)
    for name, module in network.named_modules():
        if name.endswith("output.dense"):  # BERT's branches, or all its tokens would come out alike
            module.weight *= 0.3
    outputs, last = network(images), list(network.modules())[-1]
    if isinstance(last, nn.Linear):  # or the logits' range would go to what all images share
        last.bias -= outputs.mean(0)
    return network.eval()
