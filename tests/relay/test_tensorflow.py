"""From a TensorFlow ResNet through `relay.quantize` to the graph executor."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import building
import numpy as np
import pytest
import quantized_flow
import tvm

import tvm_cudnn_int8 as ci8

EXAMPLE = Path(__file__).parents[2] / "examples" / "relay_resnet50.py"
CONVOLUTIONS = 8
pytestmark = pytest.mark.xdist_group("tensorflow")
each_route = pytest.mark.parametrize("fusion", [True, False], ids=["fused", "strategy"])


@pytest.fixture(scope="module", params=["batch norm kept", "batch norm folded"])
def network(request):
    import small_resnet

    example, model = runpy.run_path(str(EXAMPLE)), small_resnet.build()
    folding = tvm.transform.PassContext(opt_level=3)
    with folding if "folded" in request.param else contextlib.nullcontext():
        mod, _ = example["quantize"](example["freeze"](model), small_resnet.SHAPE)
    assert (mod.astext(False).count("multiply") < CONVOLUTIONS) == ("folded" in request.param)
    return mod, quantized_flow.stock_results(mod)


@each_route
def test_the_int8_body_is_identical_to_llvms(network, fusion, device):
    quantized_flow.assert_body_is_identical(*network, device, fusion, CONVOLUTIONS)


@each_route
def test_end_to_end(network, fusion, device):
    mod, stock = network
    lib = building.build(mod, device, fusion)
    quantized_flow.assert_offloaded(lib, fusion, CONVOLUTIONS)
    actual = quantized_flow.assert_same_class(lib, stock, device)
    np.testing.assert_allclose(actual, stock["probabilities"], atol=0.01)


def test_every_chain_joins_its_convolution(network):
    layers = building.layers_of(building.build(quantized_flow.int8_body(network[0])))
    assert len(layers) <= CONVOLUTIONS  # the body's seven, and one that copies its input in


@pytest.mark.parametrize("model", ["t4", "rtx-2080-ti", "rtx-3080", "a100", "h100"])
def test_builds_whole_for_each_card(network, model):
    target = tvm.target.Target(f"cuda -model={model} -libs=cudnn", host="llvm -mcpu=cascadelake")
    with ci8.options(executor="cuda"):
        lib = building.build_for(target, network[0])
    quantized_flow.assert_offloaded(lib, True, CONVOLUTIONS)
    assert not lib.get_params(), "the weights would be saved twice"


@pytest.mark.skipif(building.HAS_CUDA, reason="the example's target would need the GPU")
def test_the_manuals_example(monkeypatch):
    import small_resnet

    code = building.manual_example("from_tensorflow")
    monkeypatch.setattr(small_resnet, "SHAPE", [1, 224, 224, 3])
    monkeypatch.setattr(tvm, "cuda", tvm.cpu)
    monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    image = building.random(small_resnet.SHAPE, "float32")
    graph_def = runpy.run_path(str(EXAMPLE))["freeze"](small_resnet.build())
    names = {"graph_def": graph_def, "image": image}
    exec(code, names)
    quantized_flow.assert_offloaded(names["lib"], True, CONVOLUTIONS)
    expected = building.run_stock(names["mod"], {"input": image})
    np.testing.assert_allclose(names["module"].get_output(0).numpy(), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.xdist_group("alone")  # or the rest of this file would wait for it
@pytest.mark.skipif(building.HAS_CUDA, reason="the example's target would need the GPU")
def test_the_example_at_full_size(tmp_path):
    saved = tmp_path / "resnet50.json"
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--device", "cpu", "--save", saved],
        env={**os.environ, "TVM_CUDNN_INT8_EXECUTOR": "reference"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "53 of 53 convolutions offloaded, in 1 region.\nNothing is left" in done.stdout

    mod = tvm.ir.load_json(saved.read_text())
    stock = quantized_flow.stock_results(mod, deviation=8)  # Keras's first weights are small
    for fusion in (True, False):
        quantized_flow.assert_body_is_identical(mod, stock, "cpu", fusion, 53)
        lib = building.build(mod, "cpu", fusion)
        quantized_flow.assert_offloaded(lib, fusion, 53)
        quantized_flow.assert_same_class(lib, stock, "cpu")
