"""1x1 convolutions that run as one kernel give the bits that they give one by one."""

import functools

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import backends, check_fused, compile_for, layers_of, tried

# On the reference each case compiles its kernels, which takes seconds.
many_cases = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("reference", marks=pytest.mark.slow),
        *(pytest.param(f"chain{card}", marks=pytest.mark.gpu) for card in ("", "@80", "@75")),
    ],
)


def blocks(net, sizes, channels, skip, zero_point=0):
    """The end of a residual block and the start of the next. Gives both their results."""
    narrow, wide, last = channels
    x = net.features(narrow, *sizes, zero_point, batch=3)
    shortcut = None
    if skip == "projected":
        source = net.features(24, *sizes, zero_point // 2, batch=3)
        shortcut = net.round_trip(net.exact_conv(source, wide), 2**-5, zero_point)
        x = net.round_trip(net.exact_conv(x, narrow, 3), 2**-5, zero_point)
    elif skip == "added":
        shortcut = net.in_arena(net.features(wide, *sizes, 3, batch=3))
    if skip != "projected":
        x = net.in_arena(x)
    y = net.exact_conv(x, wide)
    y = net.round_trip(net.add(y, shortcut) if shortcut else y, 2**-4, zero_point)
    return y, net.quantize(net.relu(net.exact_conv(y, last)), 2**-5, -128)


check_chains = functools.partial(check_fused, "chain")


@many_cases
@pytest.mark.parametrize("skip", ["added", "projected", None])
@pytest.mark.parametrize(
    ("sizes", "channels", "zero_point"),
    [
        ((139, 139), (64, 256, 64), 0),
        ((101, 93), (128, 384, 128), -128),
        ((131, 127), (20, 100, 70), 9),
        ((1, 3), (72, 200, 5), -5),
    ],
)
def test_both_results_are_exact(backend, sizes, channels, zero_point, skip):
    if "@" in backend and channels[0] > 64:
        channels = (channels[0], 120, channels[2])  # so that the weights fit in 64 KiB
    net = Net(layout="NHWC")
    y, z = blocks(
        net,
        np.minimum(sizes, 5).tolist() if backend == "reference" else sizes,
        channels,
        skip,
        zero_point,
    )
    lengths = check_chains(backend, net, net.in_arena(z), net.in_arena(y))
    takes_window = "@" not in backend and channels[0] <= 64
    assert max(lengths) == (3 + takes_window if skip == "projected" else 2)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("reference", marks=pytest.mark.slow),
        pytest.param("chain", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("sizes", "seen", "dilation", "zero_point"),
    [((139, 137), 64, 1, 0), ((5, 3), 24, 2, 9), ((33, 1), 100, 1, -128)],
)
def test_a_window_before_the_chain(backend, sizes, seen, dilation, zero_point):
    net = Net()
    skip = net.in_arena(net.features(136, *sizes, 3, batch=3))
    x = net.in_arena(net.features(seen, *sizes, zero_point, batch=3))
    x = net.round_trip(net.exact_conv(x, 40, 3, dilation=dilation), 2**-5, zero_point)
    y = net.round_trip(net.add(net.exact_conv(x, 136), skip), 2**-4, zero_point)
    z = net.quantize(net.exact_conv(y, 24), 2**-5)
    assert max(check_chains(backend, net, net.in_arena(z), net.in_arena(y))) == 3


@backends("chain@80")
def test_warps_of_32_rows(backend):
    net = Net()
    _, z = blocks(net, (5, 5) if backend == "reference" else (139, 137), (56, 200, 40), "added")
    model = compile_for(backend, net.module(net.in_arena(z)))
    assert model.report.declined == ()
    np.testing.assert_array_equal(model(*net.arrays), z.value)
    if backend != "reference":
        assert tried(model, "rows", "chain") == {16, 32}


@backends("chain")
def test_a_tensor_between_that_nothing_else_reads(backend):
    net = Net()
    _, z = blocks(net, (9, 11), (40, 72, 24), "added")
    assert check_chains(backend, net, z) == [2]


@backends("chain")
def test_a_layer_that_also_adds_its_input_is_no_chain(backend):
    net = Net()
    y = net.round_trip(net.exact_conv(net.in_arena(net.features(32)), 32), 2**-5)
    assert check_chains(backend, net, net.quantize(net.add(net.exact_conv(y, 32), y), 2**-4)) == []


@many_cases
@pytest.mark.parametrize("use", ["port", "slice", "view", "join"])
def test_other_uses_of_the_tensor_between(backend, use):
    net = Net()
    y, z = blocks(net, (9, 11), (40, 64, 32), "added")
    z = net.in_arena(z)
    if use == "slice":
        y = net.in_arena(net.slice(y, C=(16, 48, 1)))
    elif use == "view":
        y = net.transpose(net.reshape(y, 4, 16, 9, 11), [0, 3, 2, 1, 4])
    elif use == "join":
        y = net.in_arena(net.concat([y, net.features(16, 9, 11, 0, 2**-4, batch=3)]))
    assert check_chains(backend, net, z, y) == ([] if use == "join" else [2])


@backends("chain")
def test_a_result_that_is_a_slice_and_expressions_in_both_layers(backend):
    net = Net()
    x = net.in_arena(net.features(24))
    for channels in (80, 32):
        floors = net.random.integers(-8, 8, (1, channels, 1, 1)) / 8
        x = net.round_trip(net.binary("maximum", net.exact_conv(x, channels), floors), 2**-5)
    assert check_chains(backend, net, net.in_arena(net.concat([net.features(16), x]))) == [2]


def test_chains_that_differ_are_tuned_apart():
    def signatures(narrow, keeps):
        net = Net()
        y, z = blocks(net, (5, 5), (narrow, 48, 32), "projected")
        with ci8.options(tactics=["chain"]):
            model = ci8.compile(net.module(*map(net.in_arena, (z, y) if keeps else (z,))))
        kernels = model._query("compile_kernels", 3, 90, 1)
        return max((k["signature"] for k in kernels if k["tactic"] == "chain"), key=len)

    assert len({signatures(16, True), signatures(16, False), signatures(32, True)}) == 3


def test_a_shortcut_runs_right_before_its_reader():
    net = Net()
    _, z = blocks(net, (5, 5), (16, 48, 32), "projected")
    signatures = [layer["signature"] for layer in layers_of(ci8.compile(net.module(z)))]
    assert "conv 3x3" in signatures[-4]
    assert signatures[-3].startswith("int8[5,5,24] -> conv 1x1")
