"""Norms as PyTorch's two exporters spell them come out whole, and as few layers."""

import io

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.commands import relative_error
from support.running import ops_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def channels_last(norm):
    return lambda x: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def by_hand(x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)


def by_variance(x):
    return (x - x.mean(1, keepdim=True)) * torch.rsqrt(x.var(1, keepdim=True) + 1e-6)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def response_norm(x):
    norms = x.norm(p=2, dim=(2, 3), keepdim=True)
    return x + x * (norms / (norms.mean(1, keepdim=True) + 1e-6))


def modules():
    """Each with the layers that it may become."""
    layer = nn.LayerNorm(16)
    return {
        "layer": (channels_last(layer), layer, ["normalize"]),
        "no gain": (channels_last(lambda x: F.layer_norm(x, (16,))), None, ["normalize"]),
        "rms": (channels_last(rms_norm), None, ["normalize"]),
        "instance": (norm := nn.InstanceNorm2d(16, affine=True), norm, ["normalize"]),
        "group": (norm := nn.GroupNorm(4, 16), norm, ["normalize"]),
        "one group": (norm := nn.GroupNorm(1, 16), norm, ["normalize"]),
        "by hand": (by_hand, None, ["normalize"]),
        "by variance": (by_variance, None, ["normalize"]),
        "l2": (F.normalize, None, ["reduce", "rearrange"]),
        "response": (response_norm, None, ["reduce", "reduce", "pointwise", "pointwise"]),
        "channel maximum": (lambda x: x * x.amax(1, True).sigmoid(), None, ["reduce", "pointwise"]),
        "log softmax": (lambda x: x.log_softmax(1), None, None),
    }


class Sandwich(nn.Module):
    def __init__(self, function, owner):
        super().__init__()
        self.first, self.last = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)
        self.function, self.owner = function, owner
        for parameter in owner.parameters() if owner else ():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class StandardizedConv(nn.Conv2d):
    """As in timm's BiT and NFNet."""

    def forward(self, x):
        rows = self.weight.reshape(1, self.out_channels, -1)
        weights = F.batch_norm(rows, None, None, self.bias, training=True, momentum=0, eps=1e-3)
        return F.conv2d(x, weights.reshape_as(self.weight))


@pytest.mark.parametrize("opset", [12, 17])
def test_weights_that_a_batch_norm_standardizes(opset):
    torch.manual_seed(0)
    network, x, file = StandardizedConv(4, 8, 3).eval(), torch.randn(16, 4, 6, 5), io.BytesIO()
    torch.onnx.export(network, (x,), file, opset_version=opset, dynamo=False)
    proto, expected = onnx.load_from_string(file.getvalue()), network(x).detach().numpy()
    np.testing.assert_allclose(ci8.compile(proto, device="cpu")(x.numpy()), expected, atol=1e-5)
    if opset < 14:  # onnxruntime does not fold that form for the quantizer
        return
    model = ci8.compile(ci8.quantize(proto, x.numpy()), device="cpu")
    assert (model.report.int8_products, model.report.declined) == (1, ())
    assert relative_error(model(x.numpy()), expected) < 0.03


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 13), (False, 17), (True, 18), (True, 23)])
def test_norms_between_convolutions(dynamo, opset):
    torch.manual_seed(0)
    cases = modules()
    network = nn.Sequential(*(Sandwich(*case[:2]) for case in cases.values())).eval()
    x, file = torch.randn(2, 16, 6, 5), io.BytesIO()
    settings = {"input_names": ["x"], "opset_version": opset, "dynamo": dynamo}
    if dynamo:
        shapes = ({0: torch.export.Dim("batch")},)
        proto = torch.onnx.export(network, (x,), dynamic_shapes=shapes, **settings).model_proto
    else:
        torch.onnx.export(network, (x,), file, dynamic_axes={"x": {0: "batch"}}, **settings)
        proto = onnx.load_from_string(file.getvalue())
    model, x = ci8.compile(proto, device="cpu"), torch.randn(3, 16, 6, 5)
    assert (model.report.regions, model.report.declined) == (1, ())
    np.testing.assert_allclose(model(x.numpy()), network(x).detach(), atol=1e-4)
    between = [part.split() for part in " ".join(ops_of(model)).split("conv")[1::2]]
    for (name, (*_, wanted)), layers in zip(cases.items(), between, strict=True):
        assert wanted in (None, layers), name
