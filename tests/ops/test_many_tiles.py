"""Layers with many tiles for each multiprocessor, which only then get some of their kernels.

The tuner checks every candidate that it tries, so a test covers them all, not just the winner.
"""

import pytest
import tvm

from support.net import Net
from support.running import backends, check_exact, tried


def sizes_for(backend, tiles_across):
    """About 900 tiles of 64 rows, with a ragged last one."""
    return (5, 7) if backend == "reference" else (139, 139 // tiles_across)


@backends("wgmma")
@pytest.mark.parametrize(
    ("channels", "filters", "size", "zero_point"),
    [
        (40, 200, 1, 0),
        (256, 136, 1, 5),  # corrections make too many constants for registers
        (500, 250, 1, 0),
        (1024, 80, 1, 0),
        (100, 128, 3, 0),
        (64, 100, 3, -9),
        (48, 56, 3, 7),
    ],
)
@pytest.mark.parametrize("skip", [False, True])
def test_warpgroups_that_take_turns(backend, channels, filters, size, zero_point, skip):
    net = Net(layout="NHWC")
    sizes = sizes_for(backend, -(-filters // 128))
    y = net.exact_conv(net.features(channels, *sizes, zero_point, batch=3), filters, size)
    if skip:
        y = net.add(y, net.features(filters, *sizes, zero_point=3, batch=3))
    model, _ = check_exact(backend, net, net.pool("max", net.quantize(y, 2**-4), (1, 1), (1, 1)))
    if backend == "wgmma":
        assert 3 in tried(model, "teams")


@backends("wgmma")
@pytest.mark.parametrize(
    ("stored", "filters", "zero_point", "skip"),
    [("float16", 200, 5, True), ("float16", 24, 0, False), ("float32", 136, 5, True)],
)
def test_results_wider_than_bytes(backend, stored, filters, zero_point, skip):
    net = Net(layout="NHWC")
    sizes = sizes_for(backend, -(-filters // 128))
    y = net.exact_conv(net.features(40, *sizes, zero_point, batch=3), filters)
    y = net.multiply(y, net.eighths((1, 1, 1, filters), "float32"))
    if skip:
        y = net.add(y, net.features(filters, *sizes, zero_point=3, batch=3))
    check_exact(backend, net, net.pool("max", net.cast(y, stored), (1, 1), (1, 1)))


@backends("wgmma")
def test_deep_layer_whose_weights_and_constants_are_not_in_registers(backend):
    net = Net(layout="NHWC")
    sizes = (3, 3) if backend == "reference" else (53, 51)
    y = net.exact_conv(net.features(2048, *sizes, zero_point=5, batch=3), 376)
    model, _ = check_exact(backend, net, net.pool("max", net.quantize(y, 2**-4), (1, 1), (1, 1)))
    if backend == "wgmma":
        assert 1 in tried(model, "shared_constants")
        assert 0 in tried(model, "resident")


@backends("stem")
@pytest.mark.parametrize(("filters", "pooled", "dtype"), [(72, True, "uint8"), (24, False, "int8")])
def test_a_stem_that_works_ahead(backend, filters, pooled, dtype):
    net = Net()
    shape = (2, 3, 9, 11) if backend == "reference" else (37, 3, 131, 157)
    x = net.dequantize(net.input(net.bytes(shape, dtype)), 2**-6, 5)
    y = net.quantize(net.exact_conv(x, filters, 5, stride=2), 2**-5, -3)
    model, _ = check_exact(
        backend, net, net.pool("max", y, (3, 3), (2, 2), (1,) * 4) if pooled else y
    )
    if backend != "reference" and tvm.cuda(0).compute_version == "9.0":
        assert tried(model, "ahead", "stem") == {0, 1}


@backends("wgmma")
@pytest.mark.parametrize(("batch", "zero_point"), [(3, 0), (50, -9)])
def test_a_halo_beside_weights_that_do_not_fit(backend, batch, zero_point):
    net = Net()
    x = net.features(500, 5, 7, zero_point, batch=1 if backend == "reference" else batch)
    model, _ = check_exact(backend, net, net.quantize(net.exact_conv(x, 200, 3), 2**-5))
    if backend != "reference":
        assert tried(model, "halo") == {0, 1}
