"""A layer's best candidates meet again within the whole network."""

import functools

import pytest

from support.fake_gpu import OUT_OF_MEMORY, Rule, races, stages
from support.net import Net
from support.programs import saved_program

pytestmark = pytest.mark.xdist_group("fake_gpu")
TACTICS = ["mma", "split_k"]
ALONE = [Rule(subject="conv_mma", microseconds=5), Rule(subject="conv_split_k", microseconds=6)]


@functools.cache
def chain(length):
    net = Net(layout="NHWC", any_batch=True)
    x = net.quantize(net.input(net.floats((1, 4, 4, 64))), 2**-5)
    for _ in range(length):
        x = net.quantize(net.exact_conv(net.dequantize(x, 2**-5), 64), 2**-3)
    return saved_program(net.module(net.pool("max", net.dequantize(x, 1), (2, 2), (2, 2))))


def winners(gpu, program, cache=""):
    model = gpu.load(cache, TACTICS, program=program)
    assert gpu.run(model, 7) == 7
    return {stage["tactic"] for stage in stages(gpu, model).values() if stage["op"] == "conv"}


def after_the_race(gpu, entry, subject, **effect):
    """A rule that starts there. A short network has the same race, and no rehearsal."""
    gpu.set_rules(*ALONE)
    assert winners(gpu, chain(2)) == {"mma"}
    log = gpu.take_log()
    last = max(i for i, (called, _) in enumerate(log) if called == "cuEventElapsedTime")
    skip = sum(called in entry and subject in about for called, about in log[:last])
    return Rule(entry, subject, skip=skip, **effect)


@pytest.mark.parametrize(("microseconds", "winner"), [(5.9, "mma"), (6.1, "split_k")])
def test_the_candidate_that_is_fastest_in_the_network_wins(gpu, tmp_path, microseconds, winner):
    slowing = after_the_race(gpu, Rule.entry, "conv_mma", microseconds=microseconds)
    gpu.set_rules(*ALONE, slowing)
    assert winners(gpu, chain(14), tmp_path) == {winner}
    gpu.take_log()
    assert winners(gpu, chain(14), tmp_path) == {winner}
    assert not races(gpu.take_log())


def test_a_choice_that_the_cache_had_is_left_as_it_is(gpu, tmp_path):
    gpu.set_rules(*ALONE)
    assert winners(gpu, chain(2), tmp_path) == {"mma"}
    gpu.set_rules(*ALONE, Rule(subject="conv_mma", microseconds=9))
    assert winners(gpu, chain(14), tmp_path) == {"mma"}


def test_with_no_room_to_rehearse_the_race_stands(gpu):
    full = after_the_race(gpu, "cuMemAlloc", "", error=OUT_OF_MEMORY, times=1)
    slowing = after_the_race(gpu, Rule.entry, "conv_mma", microseconds=9)
    gpu.set_rules(*ALONE, slowing, full)
    assert winners(gpu, chain(14)) == {"mma"}
