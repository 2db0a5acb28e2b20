import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tvm
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import command_runner, resnet_with_a_declined_op
from support.models import images, run_onnxruntime, small_resnet
from support.processes import run_python


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder with float.onnx, int8.onnx and x.npy, and returns its output."""
    monkeypatch.chdir(tmp_path)
    run = command_runner(capsys)
    onnx.save(small_resnet(), "float.onnx")
    np.save("x.npy", images(4))
    run("quantize float.onnx --calibration x.npy -o int8.onnx")
    return run


def assert_close_to_onnxruntime(actual, x, model="int8.onnx"):
    expected = run_onnxruntime(model, x)
    np.testing.assert_allclose(actual, expected, atol=0.005 * np.abs(expected).max())


def test_compile_then_run(cli, device):
    assert "2 of 2 convolutions offloaded, in 1 region" in cli("compile int8.onnx -o model.so")
    cli(f"run model.so --input x.npy --output y.npy --device {device}")
    assert_close_to_onnxruntime(np.load("y.npy"), images(4))


def test_run_with_named_arrays_and_a_fixed_shape(cli):
    np.savez("x.npz", image=images(3))
    cli("run int8.onnx --input x.npz --output y.npz --device cpu --input-shape image:3,3,32,32")
    assert_close_to_onnxruntime(np.load("y.npz")["scores"], images(3))


def test_photos(cli, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    folder = tmp_path / "photos"
    (folder / "more").mkdir(parents=True)
    Image.fromarray(pixels).save(folder / "exact.png")
    Image.fromarray(pixels).resize((90, 50)).convert("CMYK").save(folder / "more" / "wide.JPEG")
    Image.fromarray(pixels).convert("LA").save(folder / "grey.png")
    (folder / "notes.txt").write_text("not a photo")
    printed = cli(
        "quantize float.onnx --calibration photos -o int8.onnx --mean .5 .5 .5 --std 1 1 2"
    )
    assert "Skipped 1 of 4" in printed and "on 3 samples" in printed

    printed = cli(
        "run int8.onnx --input photos/exact.png photos/more/wide.JPEG --device cpu --output y.npy"
        " --mean .5 .5 .5 --std 1 1 2"
    )
    image = ((pixels / 255 - 0.5) / [1, 1, 2]).transpose(2, 0, 1)[None].astype(np.float32)
    scores = np.load("y.npy")
    assert_close_to_onnxruntime(scores[:1], image)
    assert len(scores) == 2 and printed.splitlines()[1].endswith(f"class {scores[0].argmax()}")
    assert cli("run int8.onnx --input photos --device cpu").count("photos/") == 3


def test_inspect_names_what_is_declined(cli):
    onnx.save(resnet_with_a_declined_op(batch=1), "float.onnx")
    cli("quantize float.onnx --calibration x.npy -o int8.onnx")
    cli("compile int8.onnx -o model.so --target nvidia/nvidia-t4")
    for source in ("int8.onnx", "model.so"):
        report = json.loads(cli(f"inspect {source} --json"))
        assert (report["convs_total"], report["convs_offloaded"], report["regions"]) == (2, 2, 1)
        assert [(d["name"], d["reason"]) for d in report["declined"]] == [
            ("last", "the engine has no such op")
        ]
        assert "docs/supported.md" in report["declined"][0]["advice"]
        (second,) = (x for x in report["region_details"][0]["layers"] if x["name"] == "second")
        assert (second["op"], second["input_dtype"]) == ("conv", "uint8")
        assert second["output"] == "uint8[16,16,16]" and "add" in second["fused"]
    printed = cli("inspect model.so")
    assert "  second\n" in printed and "asinh (last)" in printed and "Replace it with" in printed
    assert "compile the model with" in cli("run model.so --input x.npy --device cpu", status=1)


def test_bench(cli, device):
    results = json.loads(cli(f"bench int8.onnx --batch 1 3 --profile --json --device {device}"))
    assert [result["batch"] for result in results] == [1, 3]
    for result in results:
        assert result["images_per_second"] * result["milliseconds"] == pytest.approx(
            1e3 * result["batch"]
        )
        latencies = result["latency_milliseconds"]
        assert list(latencies) == ["min", "p50", "p90", "p99", "max"]
        assert sorted(latencies.values()) == list(latencies.values()) and latencies["min"] > 0
        assert len(result["regions"]) == (device == "cuda")
    printed = cli(f"bench int8.onnx --profile --device {device}")
    assert printed.startswith("batch 1: ") and ("second" in printed) == (device == "cuda")


def test_quantize_options_reach_the_quantizer(cli):
    flags = "--percentile 99 --symmetric --float16 head --no-bias-correction --no-equalization"
    result = json.loads(cli(f"quantize float.onnx --calibration x.npy -o out.onnx {flags} --json"))
    assert (result["int8_layers"], result["float16_layers"]) == (["first", "second"], ["head"])
    settings = {"symmetric": True, "bias_correction": False, "equalization": False}
    expected = ci8.quantize("float.onnx", "x.npy", percentile=99, float16=["head"], **settings)
    assert onnx.load("out.onnx") == expected


def test_bench_rebatches_a_model_but_not_a_library(cli):
    onnx.save(small_resnet(batch=1), "float.onnx")
    cli("quantize float.onnx --calibration x.npy -o int8.onnx")
    assert "batch 2: " in cli("bench int8.onnx --batch 2 --device cpu")
    cli("compile int8.onnx -o model.so --device cpu")
    assert "compiled for batch 1" in cli("bench model.so --batch 2", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect missing.onnx", "missing.onnx"),
        ("inspect x.npy", "not an ONNX model"),
        ("inspect cut.onnx", "cut short"),
        ("inspect pointer.onnx", "Git LFS"),
        ("inspect external.onnx", "lacks its external data"),
        ("inspect text.so", "not a compiled library"),
        ("compile int8.onnx -o nowhere/model.so", "no folder"),
        ("compile int8.onnx -o model.so --target llvm", "--device cpu"),
        ("compile int8.onnx -o model.so --input-shape data:1,3,32,32", "inputs are ['image']"),
        ("run int8.onnx --input small.npy --device cpu", "must be float32[batch, 3, 32, 32]"),
        ("run int8.onnx --input float.onnx --device cpu", "cannot be read as an image"),
        ("run int8.onnx --input x.npy --device gpu", "'cuda', 'cuda:N' or 'cpu'"),
        ("run int8.onnx --input x.npy --device cuda:99", "no usable GPU"),
        ("quantize float.onnx --calibration small.npy -o out.onnx", "must be float32"),
        ("quantize float.onnx --calibration x.npy -o nowhere/out.onnx", "no folder"),
        ("quantize float.onnx --calibration x.npy -o out.onnx --float16 third", "nearest are"),
        ("quantize float.onnx --calibration empty -o out.onnx --resize 8", "at least 32"),
        ("compare int8.onnx float.onnx --input x.npy", "the float model first"),
        ("compare float.onnx text.so --input x.npy", "needs the model that it came from"),
        ("cache import x.npy", "not an exported cache"),
        ("cache export out.zip --cache-dir empty", "is empty"),
        ("quantize float.onnx --calibration empty -o out.onnx", "no samples"),
    ],
)
def test_mistakes_get_a_short_message(cli, tmp_path, command, message):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "int8.onnx").read_bytes()[:2000])
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "text.so").write_text("text")
    (tmp_path / "empty").mkdir()
    onnx.save(small_resnet(), "external.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    np.save("small.npy", images(1, 8))
    error = cli(command, status=1)
    assert error.startswith("error: ") and message in error and error.count("\n") == 1


def test_module_entry_point_exits_with_the_status(tmp_path):
    command = [sys.executable, "-m", "tvm_cudnn_int8", "inspect", str(tmp_path / "missing.onnx")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["inspect model.so", "run model.so --input x.npy --device cpu"])
def test_a_library_opens_without_warnings_in_a_fresh_process(cli, command):
    cli("compile int8.onnx -o model.so")
    arguments = [sys.executable, "-m", "tvm_cudnn_int8", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_demo_without_the_hub(tmp_path):
    code = "from tvm_cudnn_int8.cli import main; assert main(['demo']) == 0"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    printed = run_python(code, tmp_path, TVM_CUDNN_INT8_TACTICS="stem,mma", **offline)
    assert "seeded random weights" in printed and "53 of 53" in printed and "Latency" in printed
    shares = [float(share) for share in re.findall(r"([\d.]+)%  class", printed)]
    assert len(shares) == 5 and 0 < sum(shares) < 100.3
    assert ("There is no GPU" in printed) != tvm.cuda(0).exist
    assert (tmp_path / "resnet50_int8.so").stat().st_size > 25e6
