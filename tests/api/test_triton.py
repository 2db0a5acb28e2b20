"""The example's real Triton server, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import tvm_cudnn_int8 as ci8
from support.models import images, run_onnxruntime, small_resnet

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """PyTriton needs numpy 1, so it gets an environment of its own, which borrows the rest."""
    venv.create(tmp_path / "env", symlinks=True)
    program = tmp_path / "env" / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", program, "install", "--quiet"]
    subprocess.run([*install, "--no-compile", "nvidia-pytriton==0.7.*"], check=True, timeout=600)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text("\n".join([str(Path(ci8.__file__).parents[1]), *sys.path]))
    return program


@pytest.fixture
def home():
    """PyTriton's sockets go here, and a socket's path holds only 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def network():
    """Its second output is 1 over the size of the batch that it ran in."""
    model = small_resnet()
    model.graph.node.append(helper.make_node("Sub", ["scores", "scores"], ["zeros"]))
    model.graph.node.append(helper.make_node("Softmax", ["zeros"], ["share"], axis=0))
    model.graph.output.append(helper.make_tensor_value_info("share", TensorProto.FLOAT, None))
    return model


@pytest.mark.slow
def test_32_clients_get_their_own_answers_beside_a_bad_request(python, home, tmp_path):
    pixels = np.uint8(np.clip(128 + 60 * images(32), 0, 255))
    np.save(tmp_path / "x.npy", pixels.transpose(0, 2, 3, 1))
    model = ci8.compile(network(), device="cpu", pixels="nhwc", mean=0.5, std=0.25)
    model.save(tmp_path / "model.so")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

    environment = {**os.environ, "PYTHONPATH": "", "PYTRITON_HOME": home}
    place = {"cwd": tmp_path, "env": environment}
    serve = [python, ROOT / "examples" / "triton_server.py", "model.so", "--port", port]
    drive = [python, ROOT / "tests" / "support" / "triton_clients.py", port]
    settings = "--max-batch", "12", "--wait-us", "200000"
    # A shell starts background jobs with SIGINT ignored, and the server would inherit that.
    with subprocess.Popen(["env", "--default-signal=INT", *serve, *settings], **place) as server:
        try:
            printed = subprocess.check_output(drive, timeout=400, text=True, **place)
        finally:
            server.send_signal(signal.SIGINT)
            server.wait(120)

    expected = run_onnxruntime(small_resnet(), np.float32((pixels / 255 - 0.5) / 0.25))
    answers = np.load(tmp_path / "y.npz")
    np.testing.assert_allclose(answers["scores"], expected, atol=1e-5)
    assert answers["share"].min() < 1, "no requests were batched"
    assert "unexpected shape for input 'image'" in printed
