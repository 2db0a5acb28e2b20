"""float16 and float32 layers, alone and among int8 ones."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check, check_all_exact, operands_of, ops_of, run

float_tactics = backends("cudnn", "fma", "direct")


def eighths(net, shape, dtype, most=8):
    """Sums of their products are exact in float32, so only the stated roundings remain."""
    return (net.random.integers(-most, most + 1, shape) / 8).astype(dtype)


@float_tactics
@pytest.mark.parametrize(
    ("layout", "channels", "filters", "size", "attributes"),
    [
        ("NCHW", 3, 10, (7, 7), {"padding": 3, "stride": 2}),
        ("NHWC", 37, 70, (3, 2), {"padding": (2, 0, 1, 3), "dilation": (2, 3)}),
    ],
)
def test_float32_convolution(backend, layout, channels, filters, size, attributes):
    net = Net(layout=layout, any_batch=True)
    x = net.input(net.floats(net.shape(2, channels, 13, 9)))
    w = net.constant(net.floats((filters, channels, *size)))
    y = net.relu(net.batch_norm(net.conv(x, w, kernel_layout="OIHW", **attributes)))
    assert ops_of(check(backend, net, y, roundings=0)) == ["pointwise", "conv"]


@backends("cuda", "direct")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(12, 18, 3), (32, 32, 32)])
def test_groups(backend, dtype, channels, filters, groups):
    net = Net()
    x = net.input(eighths(net, (2, channels, 9, 9), dtype))
    w = net.constant(eighths(net, (filters, channels // groups, 3, 3), dtype))
    check_all_exact(backend, net, net.conv(x, w, padding=1, groups=groups))


@float_tactics
@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_float16_sums_are_within_the_bound_for_their_length(backend, out_dtype):
    for seed in range(2):
        net = Net(seed)
        x = net.input(net.floats((1, 512, 7, 7), "float16"))
        w = net.constant(net.floats((512, 512, 3, 3), "float16"))
        _, (actual,) = run(backend, net, net.conv(x, w, padding=1, out_dtype=out_dtype))
        exact = net.conv(x, w, padding=1, out_dtype="float32").value
        x.value, w.value = np.abs(x.value), np.abs(w.value)
        magnitudes = net.conv(x, w, padding=1, out_dtype="float32").value
        # Each of n additions errs by at most one float32 step, and such errors add up as sqrt(n).
        bound = np.sqrt(512 * 9) * 2**-23 * magnitudes
        bound += (np.abs(exact) + bound) * 2**-11 * (out_dtype == "float16")
        assert actual.dtype == out_dtype and (np.abs(actual - exact) <= bound).all()


@float_tactics
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_transposed_with_a_skip(backend, dtype):
    net = Net()
    x, w = (
        net.input(eighths(net, (2, 9, 4, 5), dtype)),
        net.constant(eighths(net, (9, 7, 3, 3), dtype)),
    )
    y = net.conv(x, w, stride=2, padding=1, output_padding=1)
    check_all_exact(backend, net, net.add(y, net.resize(net.slice(x, C=(0, 7, 1)), (8, 10))))


@float_tactics
def test_float16_block_keeps_each_rounding(backend):
    net = Net()
    x = net.input(eighths(net, (2, 24, 8, 8), "float16", 64))
    y = net.conv(x, net.constant(eighths(net, (24, 24, 3, 3), "float16", 64)), padding=1)
    y = net.relu(net.add(net.add(y, net.floats((24, 1, 1), "float16")), x))
    y = net.pool("max", net.clip(y, 0.0, 300.1), (2, 2), (2, 2))
    model = check_all_exact(backend, net, y)
    assert ops_of(model) == ["pointwise", "conv", "max_pool"]


@float_tactics
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(3, 50), (2, 5, 50)])
def test_dense(backend, dtype, shape):
    net = Net()
    y = net.matmul(
        net.input(eighths(net, shape, dtype)), net.constant(eighths(net, (50, 21), dtype))
    )
    check_all_exact(backend, net, net.add(y, eighths(net, 21, dtype)))


@backends("cuda")
def test_float_layers_around_int8_ones_are_one_region_and_draw_no_warning(backend):
    net = Net()
    x = net.cast(net.input(eighths(net, (2, 3, 10, 10), "float32")), "float16")
    y = net.conv(x, net.constant(eighths(net, (16, 3, 3, 3), "float16")))
    y = net.round_trip(net.cast(y, "float32"), 2**-4)
    y = net.round_trip(net.exact_conv(y, 20, 3), 2**-4, 7)
    y = net.conv(y, net.constant(eighths(net, (5, 20, 1, 1), "float32")))
    inputs = operands_of(check_all_exact(backend, net, y))
    assert inputs == ["float16", "int8", "float32"]


@backends("fma")
def test_float16_through_the_other_ops(backend):
    net = Net()
    x = net.input(eighths(net, (2, 5, 8, 8), "float16"))
    y = net.conv(x, net.constant(eighths(net, (7, 5, 1, 1), "float16")))
    joined = net.concat([y, net.pool("average", net.resize(x, (16, 16)), (2, 2), (2, 2))])
    padded = net.pad(net.resize(joined, (16, 16), "linear", "half_pixel"), value=0.1, H=(1, 2))
    last = net.conv(joined, net.constant(eighths(net, (3, 12, 3, 3), "float16")))
    check_all_exact(backend, net, padded, net.mean(joined), last)
