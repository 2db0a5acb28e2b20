"""The convolution of every card but Hopper, with blocks that each take several tiles.

The tuner checks every candidate that it tries, so a test covers them all, not just the winner.
"""

import pytest

from support.net import Net
from support.running import backends, check_exact, stages_of, tried


@backends("persistent@80", "persistent@75", "dp4a@61")
@pytest.mark.parametrize(
    ("channels", "filters", "size", "stride", "zero_point", "skip", "knob"),
    [
        (40, 200, 1, 1, 0, True, "resident"),
        (1030, 250, 1, 1, 5, False, None),
        (120, 128, 3, 1, -9, True, "halo"),
        (56, 56, 5, 1, 0, False, "halo"),
        (128, 136, 3, 2, 7, False, None),
    ],
)
def test_many_tiles(backend, channels, filters, size, stride, zero_point, skip, knob):
    net = Net(layout="NHWC")
    batch = 2 if backend == "reference" else 151
    x = net.features(channels, 15 * stride, 19 * stride, zero_point, batch=batch)
    y = net.exact_conv(x, filters, size, stride=stride)
    if skip:
        y = net.add(y, net.features(filters, 15, 19, zero_point=3, batch=batch))
    model, _ = check_exact(backend, net, net.in_arena(net.quantize(y, 2**-4)))
    halo_fits = size < 5 or backend == "persistent@80"
    if backend != "reference" and knob and halo_fits:
        (stage,) = (one for one in stages_of(model) if f",{channels}] -> conv" in one["signature"])
        assert any(c["knobs"][knob] for c in stage["candidates"] if not c["rejection"])


@backends("persistent@80")
@pytest.mark.parametrize("stride", [1, 2])
def test_warps_of_96_rows(backend, stride):
    net = Net(layout="NHWC")
    batch = 2 if backend == "reference" else 87
    x = net.features(1016, 15 * stride, 19 * stride, 5, batch=batch)
    y = net.exact_conv(x, 250, 1, stride=stride)
    model, _ = check_exact(backend, net, net.in_arena(net.quantize(y, 2**-4)))
    if backend != "reference":
        assert 384 in tried(model, "rows", "persistent")
