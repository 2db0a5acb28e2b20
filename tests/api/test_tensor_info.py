"""`Model.inputs` and `Model.outputs`."""

import pytest

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet
from support.models import images
from support.released import unpack_saved_files
from tvm_cudnn_int8._runtime.tensor_info import describe_outputs


@pytest.mark.parametrize("batch", [2, "n"])
def test_they_describe_what_a_call_takes_and_gives(batch, tmp_path):
    net = FloatNet(8)
    maps = net.conv("maps", "image", 3, 16)
    flat = net.op("Flatten", "flat", net.op("Asinh", "left to TVM", maps))
    best, same = net.op("ArgMax", "best", flat, axis=1), net.op("Identity", "same", "image")
    shapes = {"image": [2, 3, 8, 8]} if batch == 2 else None
    built = ci8.compile(net.model(maps, flat, best, same), device="cpu", input_shapes=shapes)
    built.save(tmp_path / "model.so")
    model = ci8.load(tmp_path / "model.so")
    assert model.inputs == built.inputs == (("image", (batch, 3, 8, 8), "float32"),)
    expected = tuple(
        (name, (batch, *result.shape[1:]), str(result.dtype))
        for name, result in zip((maps, flat, best, same), model(images(2, 8)), strict=True)
    )
    assert model.outputs == built.outputs == expected
    assert (model.outputs[2].name, model.outputs[2].dtype) == ("best", "int64")

    as_first_released = {"output_names": model._output_names}
    assert describe_outputs(model._module, as_first_released, model.inputs) == expected


def test_libraries_of_the_first_release(tmp_path):
    saved = unpack_saved_files(tmp_path)
    for name in ("whole_cpu", "split_cpu", "whole_cuda"):
        model = ci8.load(saved / f"{name}.so")
        assert model.inputs == (("x0", ("batch", 16, 8, 8), "float32"),)
        assert model.outputs == (("output0", ("batch", 8, 8, 8), "float32"),)
