"""The detectors' page and its example, with small look-alikes of the real networks."""

import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import tvm_cudnn_int8 as ci8

torch = pytest.importorskip("torch")
detectors = pytest.importorskip("support.detectors")
pytestmark = pytest.mark.xdist_group("pytorch")

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "detectors.md").read_text("utf-8")
SIDE, CELL = 64, 16


class Cells(torch.nn.Module):
    """Scores each cell of a grid for being red, and for being blue."""

    def __init__(self):
        super().__init__()
        self.colours = torch.nn.Conv2d(3, 2, CELL, CELL, bias=False)
        signs = torch.tensor([[1.0, -1, -1], [-1, -1, 1]])
        self.colours.weight.data = signs[..., None, None].repeat(1, 1, CELL, CELL) / CELL**2
        starts = torch.cartesian_prod(*[torch.arange(0.0, SIDE, CELL)] * 2).flip(1)
        self.register_buffer("corners", torch.cat([starts, starts + CELL], 1)[None])


class Yolo(Cells):
    def __init__(self):
        super().__init__()
        self.ending = detectors.OneStage(300)

    def forward(self, images):
        scores = (8 * self.colours(images).flatten(2) - 4).sigmoid()
        return self.ending(torch.cat([self.corners.transpose(1, 2), scores], 1))


class Detr(Cells):
    config = types.SimpleNamespace(id2label={0: "red", 1: "blue"})

    def forward(self, images):
        logits = self.colours(images).flatten(2).transpose(1, 2)
        low, high = (self.corners / SIDE).split(2, 2)
        return types.SimpleNamespace(
            logits=torch.nn.functional.pad(logits, (0, 1), value=3.0),
            pred_boxes=torch.cat([(low + high) / 2, high - low], 2),
        )


@pytest.fixture
def street(tmp_path, monkeypatch, device):
    """A grey photo, twice as wide as the networks' input, with a red cell and a blue one."""
    monkeypatch.chdir(tmp_path)
    if device == "cpu":
        monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    pixels = np.full((SIDE, 2 * SIDE, 3), 128, np.uint8)
    pixels[16:32, 64:96], pixels[48:, :32] = (255, 0, 0), (0, 0, 230)
    Image.fromarray(pixels).save("street.jpg", quality=100, subsampling=0)
    Path("photos").mkdir()
    for turn in range(4):
        Image.fromarray(np.roll(pixels, 32 * turn, 1)[:, ::2]).save(f"photos/{turn}.png")
    network = detectors.exported(Yolo(), [np.zeros((1, 3, SIDE, SIDE), "f4")])
    onnx.helper.set_model_props(network, {"names": str(Detr.config.id2label)})
    onnx.save(network, "yolov8n.onnx")
    return pixels


@pytest.mark.parametrize("more", [["--size", str(SIDE)], ["--model", "yolov8n.onnx"]], ids=" ".join)
@pytest.mark.parametrize("quantizes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_example_draws_what_is_there(quantizes, more, street, monkeypatch, capsys):
    loader = types.SimpleNamespace(from_pretrained=lambda _: Detr())
    stand_in = types.SimpleNamespace(AutoModelForObjectDetection=loader)
    monkeypatch.setitem(sys.modules, "transformers", stand_in)
    script, *arguments = shlex.split(re.search(r"^python (examples/.*)", PAGE, re.MULTILINE)[1])
    arguments = arguments if quantizes else arguments[: arguments.index("--calibration")]
    monkeypatch.setattr(sys, "argv", [script, *arguments, *more])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    printed = re.findall(r"^(\w+) [01]\.\d\d at (.*)", capsys.readouterr().out, re.MULTILINE)
    assert printed == [("red", "64 16 96 32"), ("blue", "0 48 32 64")]
    change = np.abs(np.int16(Image.open("boxes.jpg")) - street).max(2)
    assert change[32, 70:90].min() > 30 > change[:8].max()


def test_the_pages_code_gives_boxes_from_one_region(street):
    names = {"pixels": np.ascontiguousarray(street[None, :, ::2])}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    boxes, report = names["boxes"][0], names["model"].report
    assert (report.regions, report.declined, report.int8_products) == (1, (), 1)
    np.testing.assert_array_equal(
        boxes[:2, [0, 1, 2, 3, 5]], [[32, 16, 48, 32, 0], [0, 48, 16, 64, 1]]
    )
    assert not boxes[2:].any()
    rounded = [node for node in names["quantized"].graph.node if node.op_type == "QuantizeLinear"]
    assert len(rounded) == 1, "only the convolution's input is rounded"
    accuracy = ci8.accuracy_of(names["quantized"])
    assert [one["name"] for one in accuracy["outputs"]] == ["/colours/Conv_output_0"]
    assert not accuracy["poor"]
