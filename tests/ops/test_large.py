"""Sizes past 32-bit indices, past a grid's short dimensions, and past the GPU's memory."""

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import assert_meets_contract, assert_tactic_ran

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("batch", "channels", "size"), [(2700, 64, 112), (65_537, 16, 2)], ids=["2^31", "65537"]
)
def test_first_and_last_image_of_a_huge_batch(batch, channels, size):
    """The tuner also compares every candidate with the direct kernel on all the images between."""
    net = Net(any_batch=True)
    y = net.conv_layer(net.quantized_input(2, channels, size, size), channels)
    y = net.in_arena(net.quantize(y, net.fitting_scale(y)))
    model = ci8.compile(net.module(y))
    x = np.zeros((batch, channels, size, size), np.int8)
    x[[0, -1]] = net.arrays[0]
    assert_meets_contract(model(x)[[0, -1]], y.value)
    assert_tactic_ran(model, "cuda")


def test_smaller_batch_works_after_running_out_of_memory():
    net = Net(any_batch=True)
    y = net.mean(net.conv_layer(net.quantized_input(1, 16, 32, 32), 4096))  # 16 MiB an image
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y))
    with pytest.raises(MemoryError, match="use a smaller batch"):
        model(np.zeros((30_000, 16, 32, 32), np.int8))
    assert_meets_contract(model(*net.arrays), y.value, roundings=0)
