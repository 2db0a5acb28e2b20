"""`quantize` and `compile` on live modules, against the modules themselves."""

import copy
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import tvm_cudnn_int8 as ci8
from support import torch_modules
from support.commands import command_runner
from support.running import ops_of
from support.torch_modules import Boxes, Found, TwoInputs, assert_near, by_pt2e, classifier, photos

pytestmark = pytest.mark.xdist_group("pytorch")


@pytest.fixture(scope="module")
def two_inputs():
    torch.manual_seed(0)
    module = TwoInputs().eval()
    examples = {"negate": True, "shift": torch.zeros(1, 4), "image": photos(1)}
    samples = {"image": photos(16), "shift": torch.randn(16, 4)}
    return module, ci8.quantize(module, samples, example_inputs=examples, float16=["head"])


def test_keyword_inputs_and_structured_outputs(two_inputs, place):
    module, quantized = two_inputs
    model = pickle.loads(pickle.dumps(ci8.compile(quantized, device=place)))
    assert (model.report.int8_products, model.report.float_products) == (1, 1)
    assert [one[:2] for one in model.inputs] == [
        ("image", ("batch", 3, 9, 9)),
        ("shift", ("batch", 4)),
    ]
    names = ["logits", "extras.maps.0", "extras.boxes.corners", "extras.image.0"]
    assert [one.name for one in model.outputs] == names
    image, shift = photos(16)[:3], torch.randn(3, 4)
    expected = module(image, shift=shift, negate=True)
    actual = model(shift=shift.to(place), image=image.to(place))
    assert type(actual) is Found and actual.loss is None
    maps, boxes, same = actual.extras.values()
    assert (type(maps), type(boxes), type(same), boxes.count) == (list, Boxes, tuple, 3)
    assert torch.equal(boxes.corners, actual.logits)
    assert_near(same[0], image, 0.03)
    assert_near(actual.logits, expected.logits, 0.03)
    assert_near(maps[0], expected.extras["maps"][0], 0.03)


def test_results_where_their_class_is_not_imported(two_inputs, monkeypatch, tmp_path, capsys):
    model = ci8.compile(two_inputs[1], device="cpu")
    arrays = {"image": photos(2).numpy(), "shift": np.ones((2, 4), np.float32)}
    expected = model(**arrays)
    monkeypatch.setattr(torch_modules, "Found", print)  # which no file may have called
    actual = model(**arrays)
    assert actual._fields == ("logits", "extras", "loss")
    np.testing.assert_array_equal(actual.logits, expected.logits)

    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", **arrays)
    model.save("m.so")
    command_runner(capsys)("run m.so --input x.npz --output y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["extras.maps.0"], expected.extras["maps"][0])


def test_outputs_that_were_edited_since_come_back_plain(two_inputs):
    edited = onnx.ModelProto.FromString(two_inputs[1].SerializeToString())
    del edited.graph.output[1:]
    result = ci8.compile(edited, device="cpu")(photos(2), torch.zeros(2, 4))
    assert result.shape == (2, 4)


def test_a_call_that_needs_gradients(two_inputs):
    model = ci8.compile(two_inputs[1], device="cpu")
    image, shift = photos(2), torch.zeros(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="'shift' needs a gradient"):
        model(image, shift)
    with torch.no_grad():
        assert torch.equal(model(image, shift).logits, model(image, shift.detach()).logits)


@pytest.mark.slow
@pytest.mark.parametrize("fold", [True, False])
def test_a_module_from_pt2e_runs_in_int8_and_is_left_as_it_was(fold, place):
    module = by_pt2e(classifier(), photos(8), fold)
    before = copy.deepcopy(module.state_dict())
    model = ci8.compile(module, example_inputs=photos(2), device=place)
    assert (model.report.int8_products, model.report.float_products) == (2, 0)
    assert_near(model(photos(5).to(place)), module(photos(5)), 0.01)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_sizes_that_the_module_or_the_caller_fixes():
    class OneImage(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(1, -1))

    module, x = OneImage(243, 4).eval(), photos(1)
    model = ci8.compile(module, example_inputs=x.numpy(), device="cpu")
    assert model.inputs == (("x", (1, 3, 9, 9), "float32"),)
    assert_near(model(x), module(x), 1e-5)
    shapes = {"input": [3, 3, "height", -1]}
    model = ci8.compile(classifier(), example_inputs=x, input_shapes=shapes, device="cpu")
    assert model.inputs[0].shape == (3, 3, "height", "input_axis3")
    assert model.report.declined == ()
    for x in (photos(3, 12), photos(3, 20)[:, :, 5:]):
        assert_near(model(x), classifier()(x), 1e-5)


def test_training_mode():
    module = TwoInputs().eval()
    module.body[1].train()
    with pytest.raises(ValueError, match=r"training mode \(body.1.training.*module.eval\(\)"):
        ci8.quantize(module, photos(2))
    graph = torch.export.export(nn.Sequential(nn.Dropout()), (photos(2),)).module()
    with pytest.raises(ValueError, match=r"training mode \(it runs dropout"):
        ci8.compile(graph, example_inputs=photos(2))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


class PastTheExporter(nn.Module):
    """Each output is of a form that `torch.onnx.export` fails on, or writes a broken file for."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(9, 16)
        self.register_buffer("bounds", torch.tensor([-1, 0.5, -0.25, 2]))
        self.register_buffer("bias", torch.randn(3, 9, 9))
        self.register_buffer("seen", torch.ones(9, 9).tril(-1).bool())  # the first row sees nothing

    def forward(self, x):
        attend, x = nn.functional.scaled_dot_product_attention, self.dense(x)
        torch._check_tensor_all(x.abs() < 1e6)
        plane, blocks = x[:, 0], x[:, None]
        return {
            "clipped twice": x.clamp(*self.bounds[:2]) + x.clamp(*self.bounds[2:]),
            "three axes": attend(plane, plane, plane, scale=0.3),
            "causal": attend(plane, plane, plane, is_causal=True),
            "masked": attend(plane, plane, plane, self.seen),
            "five axes": attend(blocks, blocks, blocks, attn_mask=self.bias),
        }


def test_forms_that_pytorchs_exporter_alone_fails_on():
    torch.manual_seed(0)
    module = PastTheExporter().eval()
    model = ci8.compile(module, example_inputs=photos(2), device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert ops_of(model).count("attention") == 4
    actual = model(photos(3))
    for name, expected in module(photos(3)).items():
        assert_near(actual[name], expected, 1e-5)


def test_causal_attention_at_any_length():
    class Causal(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(*heads, is_causal=True)

    module, shapes = Causal(16, 96).eval(), {"x": ["batch", "length", 16]}
    examples = torch.randn(2, 5, 16)
    model = ci8.compile(module, example_inputs=examples, input_shapes=shapes, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert model.report.float_products == 2  # the dense layer, and one attention
    for x in torch.randn(3, 9, 16), torch.randn(1, 1, 16):
        assert_near(model(x), module(x), 1e-5)


@pytest.mark.parametrize(
    ("function", "examples", "message"),
    [
        (abs, None, "needs example_inputs"),
        (abs, {"x": [photos(2)]}, "'x' is a list of tensors"),
        (abs, {"y": photos(2)}, "unexpected keyword argument 'y'"),
        (lambda x: {"a": {x}}, photos(2), "returns a set as 'a'"),
        (lambda x: x if x.sum() > 0 else -x, photos(2), "PyTorch cannot export"),
        pytest.param(torch.relu_, photos(2), "changes an input", marks=pytest.mark.slow),
    ],
)
def test_refusals(function, examples, message):
    with pytest.raises(ValueError, match=message):
        ci8.compile(Function(function), example_inputs=examples, device="cpu")


def test_the_manuals_five_lines_use_timms_preprocessing(tmp_path, monkeypatch):
    """With a stand-in for timm, whose models say how they were trained."""
    module = classifier()
    module.pretrained_cfg = {
        "input_size": (3, 224, 224),
        "mean": (0.5, 0.5, 0.5),
        "std": (0.1, 0.2, 0.5),
        "crop_pct": 1.0,
    }
    monkeypatch.setitem(sys.modules, "timm", types.ModuleType("timm"))
    sys.modules["timm"].create_model = lambda name, pretrained: module
    monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    pixels = np.uint8(128 + 25 * photos(2, 224).clip(-5, 5).permute(0, 2, 3, 1).numpy())
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(f"photos/{index}.png")
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(import timm.*?)```", page, re.DOTALL)
    assert len(list(filter(None, code.splitlines()))) == 5
    exec(code, names := {"pixels": pixels})
    floats = np.float32((pixels / 255 - 0.5) / (0.1, 0.2, 0.5)).transpose(0, 3, 1, 2)
    assert_near(torch.from_numpy(names["logits"]), module(torch.from_numpy(floats)), 0.03)
