"""Branches run side by side. The fake driver reports any two nodes of a graph that race."""

import pytest

from support.fake_gpu import Rule, stages
from support.net import Net
from support.programs import saved_program

pytestmark = pytest.mark.xdist_group("fake_gpu")


def forks(seed, lengths):
    """A branch starts from any earlier tensor. All are alike, so any two may share a place."""
    net = Net(seed, layout="NHWC", any_batch=True)
    made = [net.round_trip(net.input(net.floats((1, 4, 4, 64))), 2**-5)]
    total = None
    for length in lengths:
        x = made[net.random.integers(len(made))] if seed else made[0]
        for _ in range(length):
            made.append(x := net.round_trip(net.exact_conv(x, 64), 2**-5))
        x = net.exact_conv(x, 64)
        total = net.round_trip(net.add(x, total) if total else x, 2**-5)
    return saved_program(net.module(net.pool("max", total, (2, 2), (2, 2))))


def longest_chain_and_count(gpu, program, microseconds):
    gpu.set_rules(Rule(microseconds=microseconds))
    model = gpu.load(tactics=["split_k"], program=program)
    assert gpu.run(model, 7) == 7
    depths = []
    for index, stage in enumerate(stages(gpu, model).values()):
        awaited = stage.get("after", range(index))
        depths.append(1 + max((depths[earlier] for earlier in awaited), default=0))
    return max(depths), len(depths)


def test_a_long_branch_runs_beside_the_other(gpu):
    longest, count = longest_chain_and_count(gpu, forks(0, [8, 6]), 2)
    assert count - longest == 6


@pytest.mark.parametrize(("lengths", "microseconds"), [([8, 1], 3.5), ([8, 2], 1), ([8, 6], 50)])
def test_a_short_branch_and_long_kernels_run_in_turn(gpu, lengths, microseconds):
    longest, count = longest_chain_and_count(gpu, forks(0, lengths), microseconds)
    assert longest == count


@pytest.mark.parametrize("seed", range(1, 7))
def test_no_branch_reuses_memory_that_another_may_need(gpu, seed):
    longest, count = longest_chain_and_count(gpu, forks(seed, [7, 1, 6, 0, 8, 2, 6]), 2)
    assert longest < count
