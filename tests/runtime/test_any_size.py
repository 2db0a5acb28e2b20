"""A new size runs at once, on kernels that take it as an argument."""

import functools

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.open_size_cases import CASES, LENGTHS, network_of_integers
from support.running import OTHER_CARDS, compile_for, stages_of
from support.streams import Driver
from support.texts import by_onnxruntime, random_inputs

pytestmark = pytest.mark.gpu

# Each of the three sets of kernels, and maps of one pixel.
IMAGES = [(1, 37, 50), (2, 1, 1), (3, 2, 7), (2, 211, 190), (9, 301, 280)]


@pytest.fixture
def untuned(tmp_path):
    with ci8.options(tuning="off", cache_dir=tmp_path):
        yield


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def tactics_for_any_size(model):
    """Asserts that the last call ran no other kernels."""
    stages = stages_of(model)
    assert [s["signature"] for s in stages if "any_size" not in s["candidates"][0]["knobs"]] == []
    return {stage["tactic"] for stage in stages}


@pytest.mark.parametrize("name", CASES)
def test_each_form_of_op_is_right_at_every_size(name, untuned):
    model, sizes = CASES[name]
    compiled = ci8.compile(model)
    for one in sizes:
        feeds = random_inputs(model, **one)
        if "mask" in feeds:
            feeds["mask"][:, 0] = 1
        results = as_tuple(compiled(**feeds))
        for actual, wanted in zip(results, by_onnxruntime(model, feeds), strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, err_msg=str(one))
        assert tactics_for_any_size(compiled)


@functools.cache
def case_of(shape):
    """The reference is slow, so a large batch repeats one image."""
    model, (batch, height, width) = network_of_integers(), shape
    x = random_inputs(model, n=batch if batch < 4 else 1, height=height, width=width)["x"]
    order = np.arange(batch) % len(x)
    return {"x": x[order]}, tuple(y[order] for y in ci8.compile(model, device="cpu")(x))


@pytest.mark.parametrize(
    "backend", ["cuda", "wgmma", "mma", "split_k", "chain", "direct", *OTHER_CARDS]
)
def test_every_convolution_kernel_gives_the_references_bits(backend, untuned):
    compiled, ran = compile_for(backend, network_of_integers()), set()
    for shape in IMAGES:
        feeds, wanted = case_of(shape)
        np.testing.assert_equal(compiled(**feeds), wanted, err_msg=str(shape))
        ran |= tactics_for_any_size(compiled)
    special = {"stem", "few_inputs", "few_outputs", "depthwise", "depthwise_mma"}
    assert ran >= (special if backend == "cuda" else {backend.partition("@")[0]})


@pytest.mark.parametrize("name", ["causal attention", "encoder"])
def test_attention_on_tensor_cores_ends_at_any_key(name, untuned):
    model = CASES[name][0]
    quantized = ci8.quantize(model, random_inputs(model, n=8, length=32))
    compiled, reference = ci8.compile(quantized), ci8.compile(quantized, device="cpu")
    longer = [{"n": 2, "length": length} for length in (63, 64, 65, 256, 257, 600)]
    for one in LENGTHS if name == "encoder" else LENGTHS + longer:
        feeds = random_inputs(model, **one)
        feeds["mask"][:, 0] = 1
        actual, wanted = (as_tuple(m(**feeds))[0] for m in (compiled, reference))
        # A few results land on the next step of int8, which is about 1% of their range.
        assert np.linalg.norm(actual - wanted) <= 0.01 * np.linalg.norm(wanted), one
        assert "attention_mma" in tactics_for_any_size(compiled)


def test_bits_stay_while_tuning_replaces_the_kernels(tmp_path):
    with ci8.options(tuning="background", cache_dir=tmp_path):
        compiled = ci8.compile(network_of_integers())
    feeds, wanted = case_of(IMAGES[0])
    np.testing.assert_equal(compiled(**feeds), wanted)
    compiled.wait_for_tuning()
    np.testing.assert_equal(compiled(**feeds), wanted)
    assert all("any_size" not in s["candidates"][0]["knobs"] for s in stages_of(compiled))


@pytest.mark.slow
def test_a_thousand_sizes_leave_the_gpus_memory_bounded(tmp_path):
    """Each size has an arena of over 4 MB: 4 GB, if all were kept. Other processes add noise."""
    with ci8.options(tuning="background", cache_dir=tmp_path):
        compiled = ci8.compile(network_of_integers())
    for turn in range(1050):
        compiled(np.zeros((1, 3, 290 + turn // 32, 290 + turn % 32), np.float32))
        if turn == 50:
            before = Driver().free_bytes()
    assert compiled._query("profile")[0]["arena_bytes"] > 4e6
    assert before - Driver().free_bytes() < 1e9
