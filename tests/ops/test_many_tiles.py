"""Layers with many tiles for each multiprocessor, which only then get some of their kernels.

The tuner checks every candidate that it tries, so a test covers them all, not just the winner.
"""

import pytest

from support.net import Net
from support.running import backends, check_exact, stages_of


def sizes_for(backend, tiles_across):
    """About 900 tiles of 64 rows, with a ragged last one."""
    return (5, 7) if backend == "reference" else (139, 139 // tiles_across)


def tried(model, knob):
    """The values that a knob had among the wgmma candidates that passed their check."""
    return {
        candidate["knobs"][knob]
        for stage in stages_of(model)
        for candidate in stage["candidates"]
        if candidate["tactic"] == "wgmma" and not candidate["rejection"]
    }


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
