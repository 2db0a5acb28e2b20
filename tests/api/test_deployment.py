"""From the machine that compiles to the machines that run."""

import csv
import importlib.util
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import command_runner, relative_error, resnet_with_a_declined_op
from support.models import images, residual_net, run_onnxruntime, small_resnet
from support.processes import child_environment, run_python

ROOT = Path(__file__).parents[2]
SAMPLES = images(4)


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def run_model(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpp") / "run_model"
    run("make", "-C", ROOT / "examples" / "cpp", f"PYTHON={sys.executable}", f"PROGRAM={program}")
    return program


@pytest.mark.xdist_group("cpp")
@pytest.mark.parametrize(
    ("device", "network"),
    [
        ("cpu", small_resnet),
        pytest.param("cuda", small_resnet, marks=pytest.mark.gpu),
        pytest.param("cuda", resnet_with_a_declined_op, marks=pytest.mark.gpu),
    ],
)
def test_cpp_program_with_no_compiler_runs_what_was_compiled_with_no_gpu(
    run_model, device, network, tmp_path
):
    quantized = ci8.quantize(network(4), SAMPLES, tmp_path / "int8.onnx")
    code = "import tvm_cudnn_int8 as ci8; ci8.compile('int8.onnx').save('model.so')"
    run_python(code, tmp_path, CUDA_VISIBLE_DEVICES="", TVM_COMPILE_FORCE_FALLBACK="1")
    SAMPLES.tofile(tmp_path / "x")
    arguments = ["model.so", device, "x", "y", *map(str, SAMPLES.shape)]
    run(run_model, *arguments, cwd=tmp_path, env={**os.environ, "PATH": "", "CXX": ""})
    actual = np.fromfile(tmp_path / "y", np.float32).reshape(4, 10)
    assert relative_error(actual, run_onnxruntime(quantized, SAMPLES)) < 0.005


def test_tvms_own_kernels_are_exported_as_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")  # as on a machine with no GPU
    quantized = ci8.quantize(resnet_with_a_declined_op(), SAMPLES)
    ci8.compile(quantized, "cuda -arch=sm_80").save(tmp_path / "model.so")
    library = (tmp_path / "model.so").read_bytes()
    # The oldest of its major version. TVM takes NVRTC 12 if an earlier test has loaded that.
    assert re.search(rb"\.version [89]\.0\n\.target sm_80", library)
    assert b"asinhf(" not in library


def test_a_model_pickles_with_its_device_and_options(device, tmp_path):
    net, y = residual_net()
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y), device=device)
    # The second copy is of a model whose file is gone.
    copy = pickle.loads(pickle.dumps(model))
    assert copy.report == model.report
    (tmp_path / "pickled").write_bytes(pickle.dumps((copy, net.arrays[0])))
    code = """
        import numpy, pickle
        model, x = pickle.load(open("pickled", "rb"))
        numpy.save("y", model(x))
        (region,) = model._query("profile")
        print(*sorted({stage["tactic"] for stage in (region or {}).get("stages", ())}))
    """
    tactics = run_python(code, tmp_path, PATH="").split()
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), y.value)
    assert tactics == (["mma", "pointwise"] if device == "cuda" else [])


def entries(cache):
    files = (path for path in (cache / "v1").iterdir() if len(path.name) == 24)
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_cache_export_and_import(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli, name = command_runner(capsys), "0123456789abcdef01234567"
    Path("old/v1").mkdir(0o700, parents=True)
    Path("old/v1", name).write_bytes(b"entry" * 100)
    Path("old/v1/partial.aB3xYz").write_bytes(b"half")
    assert "Wrote 1 entries" in cli("cache export tuned.zip --cache-dir old")
    monkeypatch.setenv("TVM_CUDNN_INT8_CACHE_DIR", "new/place")
    cli("cache import tuned.zip")
    assert {p.name: p.read_bytes() for p in Path("new/place/v1").iterdir()} == {
        name: b"entry" * 100
    }

    whole = Path("tuned.zip").read_bytes()
    Path("cut.zip").write_bytes(whole[:-30])
    Path("flipped.zip").write_bytes(whole[:60] + bytes([whole[60] ^ 1]) + whole[61:])
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr(f"v1/{name}", "entry")
        archive.writestr("v1/../notes.txt", "not an entry")
    for bad in ("cut", "flipped", "other"):
        assert "is damaged" in cli(f"cache import {bad}.zip --cache-dir untouched", status=1)
    assert not Path("untouched").exists()
    Path("new/place/v1").chmod(0o777)
    assert "would be ignored" in cli("cache import tuned.zip", status=1)


@pytest.mark.gpu
def test_a_new_host_starts_warm(capsys, tmp_path):
    """Tuning or compiling would write entries."""
    net, y = residual_net()
    ci8.compile(net.module(y)).save(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", net.arrays[0])
    code = (
        "import numpy as n, tvm_cudnn_int8 as c; n.save('y', c.load('model.so')(n.load('x.npy')))"
    )
    cli, old, new = command_runner(capsys), tmp_path / "old", tmp_path / "new"
    run_python(code, tmp_path, TVM_CUDNN_INT8_CACHE_DIR=str(old))
    cli(f"cache export {tmp_path}/tuned.zip --cache-dir {old}")
    cli(f"cache import {tmp_path}/tuned.zip --cache-dir {new}")
    imported = entries(new)
    run_python(code, tmp_path, TVM_CUDNN_INT8_CACHE_DIR=str(new))
    assert entries(new) == imported and imported.keys() == entries(old).keys()
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), y.value)


@pytest.fixture
def photos(tmp_path):
    """Writes float.onnx and photos/, and gives each photo's name and the model's input for it."""
    onnx.save(small_resnet(), tmp_path / "float.onnx")
    (tmp_path / "photos" / "more").mkdir(parents=True)
    (tmp_path / "photos" / "notes.txt").write_text("not a photo")
    pixels = np.clip(128 + 60 * images(10), 0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(tmp_path / "photos" / ("more" * (index % 2)) / f"{index}.png")
    inputs = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return inputs.transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.slow
def test_ray_example(photos, device, tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    quantized = ci8.quantize(tmp_path / "float.onnx", photos)
    ci8.compile(quantized).save(tmp_path / "model.so")
    script = ROOT / "examples" / "ray_batch_inference.py"
    arguments = f"model.so photos out --device {device} --size 32 --batch-size 4".split()
    environment = child_environment(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0")
    run(sys.executable, script, *arguments, cwd=tmp_path, env=environment)
    files = (path.read_text().splitlines() for path in (tmp_path / "out").glob("*.csv"))
    rows = [row for lines in files for row in csv.DictReader(lines)]
    rows.sort(key=lambda row: int(Path(row["path"]).stem))
    expected = run_onnxruntime(quantized, photos)
    assert [int(row["class"]) for row in rows] == expected.argmax(1).tolist()
    np.testing.assert_allclose([float(row["score"]) for row in rows], expected.max(1), rtol=0.01)


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(photos, tmp_path):
    """It is built from the sdist, and gets nothing but its own dependencies."""
    ours = "PYTHONPATH", "CMAKE_ARGS"
    environment = {name: value for name, value in os.environ.items() if name not in ours}

    def call(program, arguments):
        return run(program, *arguments.split(), cwd=tmp_path, env=environment)

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path, env=environment)
    (wheel,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m venv fresh")
    call("fresh/bin/pip", f"install --quiet --no-compile {wheel.name}")
    for command in (
        "doctor",
        "quantize float.onnx --calibration photos -o int8.onnx",
        "compare float.onnx int8.onnx --input photos --html compare.html",
        "compile int8.onnx -o model.so",
        "run model.so --input photos/0.png --output y.npy --device cpu",
    ):
        call("fresh/bin/tvm-cudnn-int8", command)
    expected = run_onnxruntime(str(tmp_path / "float.onnx"), photos[:1])
    assert relative_error(np.load(tmp_path / "y.npy"), expected) < 0.03
    shutil.rmtree(tmp_path / "fresh")  # gigabytes of NVIDIA's wheels
