"""Networks with norms, attention or shuffles, each built by its own library where it has one."""

from collections.abc import Callable

import torch
from torch import nn


class _Skip(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _srresnet() -> nn.Module:
    def conv(inputs: int, outputs: int, size: int = 3) -> nn.Module:
        return nn.Conv2d(inputs, outputs, size, padding=size // 2)

    def normed() -> list[nn.Module]:
        return [conv(64, 64), nn.BatchNorm2d(64)]

    blocks = [_Skip(*normed(), nn.PReLU(64), *normed()) for _ in range(16)]
    doublings = [nn.Sequential(conv(64, 256), nn.PixelShuffle(2), nn.PReLU(64)) for _ in range(2)]
    body = _Skip(*blocks, *normed())
    return nn.Sequential(conv(3, 64, 9), nn.PReLU(64), body, *doublings, conv(64, 3, 9))


def _style_transfer() -> nn.Module:
    def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)]

    def unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        norm = nn.InstanceNorm2d(outputs, affine=True)
        return [*conv(inputs, outputs, size, stride), norm, nn.ReLU()]

    down = [*unit(3, 32, 9), *unit(32, 64, stride=2), *unit(64, 128, stride=2)]
    blocks = [_Skip(*unit(128, 128), *unit(128, 128)[:-1]) for _ in range(5)]
    up = [nn.Upsample(scale_factor=2), *unit(128, 64), nn.Upsample(scale_factor=2), *unit(64, 32)]
    return nn.Sequential(*down, *blocks, *up, *conv(32, 3, 9))


class _Segformer(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.SegformerConfig(num_labels=150)
        self.network = transformers.SegformerForSemanticSegmentation(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images).logits


class _Bert(nn.Module):
    """Token 0 is padding, which the mask hides."""

    def __init__(self):
        import transformers

        super().__init__()
        self.network = transformers.BertModel(transformers.BertConfig())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.network(tokens, attention_mask=(tokens != 0).long()).pooler_output


def _from_timm(name: str, **settings: float) -> nn.Module:
    import timm

    return timm.create_model(name, **settings)


def _from_ultralytics(name: str) -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel(f"{name}.yaml", verbose=False)
    head = network.model[-1]
    head.export, head.format = True, "onnx"  # one output, with the boxes decoded
    return network


RECENT: dict[str, Callable[[], nn.Module]] = {
    "vit_b": lambda: _from_timm("vit_base_patch16_224"),
    # With its default of 1e-6, no block would matter to the result.
    "convnext_t": lambda: _from_timm("convnext_tiny", ls_init_value=0.3),
    "swin_t": lambda: _from_timm("swin_tiny_patch4_window7_224"),
    "mobilevit_s": lambda: _from_timm("mobilevit_s"),
    "segformer_b0": _Segformer,
    "bert": _Bert,
    "srresnet": _srresnet,
    "style_transfer": _style_transfer,
    "yolov8n": lambda: _from_ultralytics("yolov8n"),
    "yolo11n": lambda: _from_ultralytics("yolo11n"),
}
