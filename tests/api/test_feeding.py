"""`Model.map`, and the folders that `run` feeds through it."""

import itertools
import json
import threading

import numpy as np
import pytest
from onnx import helper
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import command_runner
from support.models import images, onnx_model, run_onnxruntime, small_resnet
from tvm_cudnn_int8._support.in_order import map_in_order


@pytest.fixture(scope="module")
def difference():
    node = helper.make_node("Sub", ["a", "b"], ["y"])
    return ci8.compile(onnx_model([node], {"a": ["n"], "b": ["n"]}, {"y": None}, {}), device="cpu")


def test_each_batch_gets_its_own_result_in_order(device):
    with ci8.options(tactics=["fma"]):
        model = ci8.compile(small_resnet(), device=device)
    batches = [images(2 - seed // 11, seed=seed) for seed in range(12)]
    for actual, batch in zip(model.map(iter(batches)), batches, strict=True):
        np.testing.assert_allclose(actual, run_onnxruntime(small_resnet(), batch), atol=1e-4)


def test_several_inputs_by_position_or_by_name(difference):
    a, b = np.float32([5]), np.float32([2])
    results = difference.map([(a, b), [b, a], {"b": b, "a": a}, (a, [1.0])])
    assert [result.item() for result in results] == [3, -3, 3, 4]
    assert list(difference.map([])) == []


def test_an_endless_stream_is_read_only_a_little_ahead(difference):
    numbers, threads = itertools.count(), threading.active_count()
    results = difference.map(((np.float32([n]), np.float32([0])) for n in numbers), ahead=3)
    assert [result.item() for result in itertools.islice(results, 10)] == list(range(10))
    results.close()
    assert next(numbers) <= 12
    assert threading.active_count() == threads


@pytest.mark.parametrize(("fault", "error"), [("batch", ValueError), ("source", OSError)])
def test_an_error_comes_after_the_results_before_it(difference, fault, error):
    def batches():
        yield from [(np.float32([n]), np.float32([0])) for n in range(3)]
        if fault == "source":
            raise OSError
        yield np.float32([1, 2]), np.float32([1])

    seen = []
    with pytest.raises(error):
        for result in difference.map(batches()):
            seen.append(result.item())
    assert seen == [0, 1, 2]


def test_mistakes_are_told_at_once(difference):
    with pytest.raises(ValueError, match="1 or more"):
        difference.map([], ahead=0)
    with pytest.raises(TypeError, match="iterable of batches"):
        difference.map({"a": np.float32([1])})


def test_items_overlap_and_a_late_first_one_stays_first():
    finished = [threading.Event() for _ in range(3)]

    def after_the_next(index):
        assert index == 2 or finished[index + 1].wait(60)
        finished[index].set()
        return index

    assert list(map_in_order(after_the_next, range(3), 3, 3)) == [0, 1, 2]


def test_run_takes_a_folder_of_several_batches(capsys, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 32, 32, 3), np.uint8)
    pixels //= np.arange(1, 71, dtype=np.uint8)[:, None, None, None]
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(tmp_path / f"{index:02}.png")
    (tmp_path / "31.png").write_bytes(b"not a photo")
    ci8.compile(small_resnet(), device="cpu", pixels="nhwc", mean=0, std=1).save(tmp_path / "m.so")
    command = f"run {tmp_path}/m.so --input {tmp_path} --output {tmp_path}/y.npy --json"
    files = json.loads(command_runner(capsys)(command))["files"]
    kept = [index for index in range(70) if index != 31]
    assert files == [f"{tmp_path}/{index:02}.png" for index in kept]
    floats = np.float32(pixels[kept] / 255).transpose(0, 3, 1, 2)
    expected = run_onnxruntime(small_resnet(), floats)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
