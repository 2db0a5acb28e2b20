"""The commands, on files that are damaged, too large, or not quite as the manual has them."""

import contextlib
import io
import json
import os
import pickle
import resource
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, command_runner
from support.models import images, run_onnxruntime, small_resnet
from tvm_cudnn_int8._runtime.ffi import require_library
from tvm_cudnn_int8.cli import main

X = images(4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    onnx.save(small_resnet(), folder / "float.onnx")
    ci8.compile(small_resnet(3), device="cpu").save(folder / "three.so")
    np.save(folder / "x.npy", X)
    return folder


@pytest.fixture
def cli(files, capsys, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return command_runner(capsys)


def error_of(cli, command):
    error = cli(command, status=1)
    assert error.startswith("error: ") and error.count("\n") == 1 and "unexpected" not in error
    return error


def assert_scores(path, x):
    np.testing.assert_allclose(np.load(path), run_onnxruntime(small_resnet(), x), atol=1e-5)


def test_a_library_that_is_cut_anywhere(cli):
    size = os.path.getsize("three.so")
    shutil.copy("three.so", "cut.so")
    for length in sorted({*range(0, size, 4093), *range(130), *range(size - 130, size)})[::-1]:
        os.truncate("cut.so", length)
        with pytest.raises(ValueError, match=r"cut short|not a compiled library"):
            require_library(Path("cut.so"))


def test_a_library_with_a_changed_byte(cli):
    whole = Path("three.so").read_bytes()
    for place in (*range(8, 40), *range(64, len(whole), len(whole) // 100)):
        Path("bad.so").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            ci8.load("bad.so")


def test_a_library_that_was_stripped_or_saved_again_still_runs(cli):
    subprocess.run(["strip", "three.so", "-o", "stripped.so"], check=True)
    ci8.load("three.so").save("again.so")
    for name in ("stripped.so", "again.so"):
        cli(f"run {name} --input x.npy --output y.npy")
        assert_scores("y.npy", X)


@pytest.mark.parametrize("tail", [b"", b"\0"], ids=["short", "sized in advance"])
def test_every_way_to_open_a_cut_library(cli, tail):
    whole = Path("three.so").read_bytes()
    cut = whole[: len(whole) // 2] + tail * (len(whole) - len(whole) // 2)
    Path("cut.so").write_bytes(cut)
    for command in ("run cut.so --input x.npy", "inspect cut.so", "bench cut.so"):
        assert "cut.so is a library that is cut short" in error_of(cli, command)
    unpickle, (_, *settings) = ci8.load("three.so").__reduce__()

    class Damaged:
        def __reduce__(self):
            return unpickle, (cut, *settings)

    with pytest.raises(ValueError, match="cut short"):
        pickle.loads(pickle.dumps(Damaged()))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_arrays(cli, save):
    save(stream := io.BytesIO(), X)
    whole = stream.getvalue()
    garbled = whole[:60] + b"\xff(" * 8 + whole[76:]
    for content in (b"", whole[:5], whole[:100], whole[:-1], garbled):
        Path("bad.npz").write_bytes(content)
        assert "bad.npz is not a whole" in error_of(cli, "run three.so --input bad.npz")


def test_an_array_whose_header_claims_terabytes(cli):
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 3, 32, 32)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.write("huge.npy", "image.npy")
    for name in ("huge.npy", "huge.npz"):
        assert f"{name} is not a whole" in error_of(cli, f"run three.so --input {name}")


def test_labels_beside_the_input_are_not_read(cli):
    np.savez("named.npz", labels=np.array([{}] * 4), image=X.astype(">f8"))
    cli("run three.so --input named.npz --output y.npy")
    assert_scores("y.npy", X)
    assert ci8.quantize("float.onnx", "named.npz") == ci8.quantize("float.onnx", X)
    np.savez("other.npz", data=X, labels=np.arange(4))
    error = error_of(cli, "run three.so --input other.npz")
    assert "holds 'data', 'labels'" in error and "['image']" in error


@pytest.mark.parametrize("count", [1, 3, 7])
def test_a_fixed_batch_takes_any_number_of_samples(cli, count):
    np.save("many.npy", images(count))
    cli("run three.so --input many.npy --output y.npy")
    assert_scores("y.npy", images(count))


def test_an_output_with_no_batch_axis_is_never_cut_into_rows(cli):
    model = small_resnet(1)
    model.graph.node.append(helper.make_node("Transpose", ["scores"], ["column"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("column", 1, None))
    onnx.save(model, "column.onnx")
    cli("run column.onnx --input x.npy --output y.npy --device cpu")
    expected = run_onnxruntime(small_resnet(), X)[..., None]
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)
    command = "run column.onnx --input x.npy --device cpu --input-shape image:3,3,32,32"
    assert "no row for each sample" in error_of(cli, command)


def test_skipped_photos_are_named_and_rows_match_files(cli, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    os.mkdir("p")
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(f"p/{index}.png")
        Path(f"p/{index}.txt").write_text("a label")
    os.truncate("p/1.png", 500)
    command = "run --mean 0 three.so --std=1 --input p --output y.npy --json"
    assert main(command.split()) == 0
    printed = capsys.readouterr()
    assert "p/1.png: image file is truncated" in printed.err
    assert "not images: p/0.txt, p/1.txt, p/2.txt and 2 more" in printed.err
    result = json.loads(printed.out)
    assert result["files"] == ["p/0.png", "p/2.png", "p/3.png", "p/4.png"]
    assert len(result["skipped_files"]) == 6
    assert_scores("y.npy", np.float32(pixels[[0, 2, 3, 4]] / 255).transpose(0, 3, 1, 2))
    assert "p/1.png" in cli("quantize --mean 0 0 0 float.onnx --calibration p -o q.onnx")
    for command in (
        "quantize float.onnx --calibration p -o q.onnx",
        "compare float.onnx q.onnx --input p",
    ):
        assert json.loads(cli(f"{command} --json"))["skipped_files"] == result["skipped_files"]

    net = FloatNet()
    onnx.save(net.model(net.conv("maps", "image", 3, 4)), "maps.onnx")
    assert "Row 1: p/2.png\n" in cli("run maps.onnx --input p --device cpu")


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "command",
    [
        "run three.so --input x.npy --output old.npy",
        "run three.so --input x.npy --output old.npz",
        "compile float.onnx --device cpu -o old.so",
        "bench three.so --html old.html",
    ],
)
def test_a_full_disk_leaves_the_older_file(cli, command):
    old = Path(command.split()[-1])
    old.write_text("old")
    before = sorted(os.listdir())
    with room_for(200):
        error = error_of(cli, command)
    assert (old.read_text(), sorted(os.listdir())) == ("old", before)
    assert old.suffix == ".so" or f"File too large: '{old}'" in error  # linking fails sooner


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile float.onnx -o float.onnx", "the model itself"),
        ("run three.so --input x.npy --output three.so", "the model itself"),
        ("compile float.onnx -o m.so --input-shape image:1,3,1000000,1000000", "is too large"),
        ("bench float.onnx --device cpu --batch 10000000000", "at batch 10000000000 would take"),
    ],
)
def test_refused_before_any_harm(cli, command, message):
    assert message in error_of(cli, command)


def test_inspect_opens_with_its_verdict_and_stays_short(cli):
    net, x = FloatNet(8), "image"
    for index in range(31):
        x = net.conv(f"conv{index}", x, 3, 3)
    for index in range(8):
        x = net.op("Asinh", f"curve{index}", x)
    onnx.save(net.model(x), "long.onnx")
    cli("compile long.onnx --device cpu -o long.so")
    lines = cli("inspect long.so").splitlines()
    assert lines[0] == "Convolutions and products: 0 in int8, 31 in float. Left to TVM: 8 ops."
    assert len(lines) < 12 and "asinh (curve0, curve1, curve2 and 5 more)" in lines[3]
    assert "conv30" in cli("inspect long.so --layers")
