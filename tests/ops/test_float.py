"""float16 and float32 layers, alone and among int8 ones."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check, check_all_exact, operands_of, ops_of, run

float_tactics = backends("cudnn", "fma", "direct")
half_tactics = backends(
    "cudnn", "wgmma", "mma", "split_k", "mma@75", "persistent@80", "fma", "direct"
)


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


@half_tactics
@pytest.mark.parametrize(
    ("channels", "filters", "size", "attributes"),
    [
        (37, 70, (3, 2), {"padding": (2, 0, 1, 3), "dilation": (2, 3)}),
        (136, 20, (1, 1), {"stride": 2}),
    ],
)
def test_float16_convolution_that_writes_int8(backend, channels, filters, size, attributes):
    net = Net()
    x = net.input(net.eighths((2, channels, 13, 9), "float16"))
    y = net.conv(x, net.constant(net.eighths((filters, channels, *size), "float16")), **attributes)
    check_all_exact(backend, net, net.in_arena(net.quantize(net.cast(y, "float32"), 2**-3, 5)))


@backends("wgmma", "mma")
@pytest.mark.parametrize(("channels", "side"), [(24, 9), (136, 120)])
def test_int8_product_on_a_float16_stream(backend, channels, side):
    net = Net(layout="NHWC")
    stream = net.cast(
        net.in_arena(net.input(net.eighths((2, side, 150, channels), "float16", 64))), "float32"
    )
    y = net.add(net.exact_conv(net.round_trip(stream, 2**-3), channels), stream)
    check_all_exact(backend, net, net.in_arena(net.cast(y, "float16")))


@backends("depthwise")
@pytest.mark.parametrize(
    ("dtype", "size", "stride", "quantized"),
    [
        ("float16", 3, 1, True),
        ("float16", 5, 2, False),
        ("float16", 7, 1, False),
        ("float32", 3, 2, True),
    ],
)
def test_one_channel_a_group(backend, dtype, size, stride, quantized):
    net = Net()
    x = net.input(net.eighths((2, 21, 11, 9), dtype))
    w = net.constant(net.eighths((21, 1, size, size), dtype))
    y = net.conv(x, w, stride, size // 2, groups=21)
    check_all_exact(backend, net, net.quantize(net.cast(y, "float32"), 2**-4) if quantized else y)


@backends("cuda", "direct")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(12, 18, 3), (32, 32, 32)])
def test_groups(backend, dtype, channels, filters, groups):
    net = Net()
    x = net.input(net.eighths((2, channels, 9, 9), dtype))
    w = net.constant(net.eighths((filters, channels // groups, 3, 3), dtype))
    check_all_exact(backend, net, net.conv(x, w, padding=1, groups=groups))


@backends("cudnn", "wgmma", "mma", "mma@75", "fma", "direct")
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
        net.input(net.eighths((2, 9, 4, 5), dtype)),
        net.constant(net.eighths((9, 7, 3, 3), dtype)),
    )
    y = net.conv(x, w, stride=2, padding=1, output_padding=1)
    check_all_exact(backend, net, net.add(y, net.resize(net.slice(x, C=(0, 7, 1)), (8, 10))))


@half_tactics
def test_float16_block_keeps_each_rounding(backend):
    net = Net()
    x = net.input(net.eighths((2, 24, 8, 8), "float16", 64))
    y = net.conv(x, net.constant(net.eighths((24, 24, 3, 3), "float16", 64)), padding=1)
    y = net.relu(net.add(net.add(y, net.floats((24, 1, 1), "float16")), x))
    y = net.pool("max", net.clip(y, 0.0, 300.1), (2, 2), (2, 2))
    model = check_all_exact(backend, net, y)
    assert ops_of(model) == ["pointwise", "conv", "max_pool"]


@float_tactics
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(3, 50), (2, 5, 50)])
def test_dense(backend, dtype, shape):
    net = Net()
    y = net.matmul(net.input(net.eighths(shape, dtype)), net.constant(net.eighths((50, 21), dtype)))
    check_all_exact(backend, net, net.add(y, net.eighths(21, dtype)))


@backends("cuda")
def test_float_layers_around_int8_ones_are_one_region_and_draw_no_warning(backend):
    net = Net()
    x = net.cast(net.input(net.eighths((2, 3, 10, 10), "float32")), "float16")
    y = net.conv(x, net.constant(net.eighths((16, 3, 3, 3), "float16")))
    y = net.round_trip(net.cast(y, "float32"), 2**-4)
    y = net.round_trip(net.exact_conv(y, 20, 3), 2**-4, 7)
    y = net.conv(y, net.constant(net.eighths((5, 20, 1, 1), "float32")))
    inputs = operands_of(check_all_exact(backend, net, y))
    assert inputs == ["float16", "int8", "float32"]


@backends("fma")
def test_float16_through_the_other_ops(backend):
    net = Net()
    x = net.input(net.eighths((2, 5, 8, 8), "float16"))
    y = net.conv(x, net.constant(net.eighths((7, 5, 1, 1), "float16")))
    joined = net.concat([y, net.pool("average", net.resize(x, (16, 16)), (2, 2), (2, 2))])
    padded = net.pad(net.resize(joined, (16, 16), "linear", "half_pixel"), value=0.1, H=(1, 2))
    last = net.conv(joined, net.constant(net.eighths((3, 12, 3, 3), "float16")))
    check_all_exact(backend, net, padded, net.mean(joined), last)
