"""Small PyTorch modules, for the tests that pass them live."""

import dataclasses
from typing import NamedTuple

import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


class Boxes(NamedTuple):
    corners: torch.Tensor
    count: int


@dataclasses.dataclass
class Found:
    logits: torch.Tensor
    extras: dict
    loss: torch.Tensor | None = None


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, 4)

    def forward(self, image, unused=None, *, shift, negate=False):
        maps = self.body(image)
        logits = self.head(maps.mean((2, 3))) + shift
        logits = -logits if negate else logits
        return Found(logits, {"maps": [maps], "boxes": Boxes(logits, 3), "image": (image,)})


def classifier(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    return nn.Sequential(*layers).eval()


def photos(count, size=9):
    generator = torch.Generator().manual_seed(count)
    noise = torch.randn(count, 3, size, size, generator=generator)
    return noise + torch.randn(count, 3, 1, 1, generator=generator)


def by_pt2e(module, samples, fold=True):
    config = x86.get_default_x86_inductor_quantization_config()
    spec = dataclasses.replace(
        config.input_activation, observer_or_fake_quant_ctr=pt2e.MinMaxObserver
    )
    config = dataclasses.replace(config, input_activation=spec, output_activation=spec)
    batch = ({0: torch.export.Dim.DYNAMIC},)
    # Unless it is strict, PyTorch 2.11 leaves out the labels that the quantizer finds layers by.
    graph = torch.export.export(module, (samples,), dynamic_shapes=batch, strict=True).module()
    observed = quantize_pt2e.prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
    observed(samples)
    quantized = quantize_pt2e.convert_pt2e(observed, fold_quantize=fold)
    assert "dequantize" in quantized.code
    return quantized


def assert_near(actual, expected, share):
    """Within that share of the largest value."""
    bound = share * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=bound)
