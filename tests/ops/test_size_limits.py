"""The limits on size that docs/supported.md states. No tensor of these sizes is ever made."""

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net


def declined_reasons(height, width, finish=lambda y: y, filters=1):
    x = relax.Var("x", relax.TensorType((1, 1, height, width), "int8"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            weights = relax.const(np.ones((filters, 1, 1, 1), np.int8))
            sums = builder.emit(relax.op.nn.conv2d(x, weights, out_dtype="int32"))
            result = builder.emit_output(finish(relax.op.astype(sums, "float32")))
        builder.emit_func_output(result)
    report = ci8.compile(builder.get(), device="cpu").report
    return [node.reason for node in report.declined]


@pytest.mark.parametrize(
    ("height", "width"), [(1, 2**24), (2**13, 2**14 - 1)], ids=["one axis", "padded elements"]
)
def test_image_past_the_largest_is_declined(height, width):
    assert declined_reasons(height, width) == []
    with pytest.warns(ci8.DeclinedWarning, match=r"2\^31 elements or more, or over 2\^24"):
        assert declined_reasons(height, width + 1)


def test_rearranging_past_the_largest_is_declined():
    def transposed(y):
        return relax.op.permute_dims(y, [0, 1, 3, 2])

    assert declined_reasons(2**10, 2**10, transposed, 256) == []
    assert declined_reasons(2**10, 2**10, transposed, 257) == ["it rearranges over 2^28 elements"]


def test_batch_past_the_largest_is_refused():
    net = Net(any_batch=True)
    y = net.mean(net.resize(net.features(1, 1, 1), (1000, 1000)))
    model = ci8.compile(net.module(y), device="cpu")
    with pytest.raises(ValueError, match="a batch of 2001 is too large: at most 2000 images"):
        model(np.zeros((2001, 8, 1, 1), np.int8))
