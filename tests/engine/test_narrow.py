"""Calls that overlap get the kernels of a larger batch size, where those serve them faster."""

import time

import pytest
import tvm

from support.fake_gpu import OUT_OF_MEMORY, Rule, kernels, profile, races, until
from support.net import Net
from support.programs import saved_program

pytestmark = pytest.mark.xdist_group("fake_gpu")
FAST_MMA, SLOW_MMA = (Rule(subject="conv_mma", microseconds=time) for time in (1, 20))
TACTICS = ["mma", "split_k", "stem", "pool", "pointwise"]


def overlap(gpu, model, batch=2):
    for tag in (1, 2):
        assert gpu.run(model, tag, batch, stream=gpu.stream()) == tag


def tuned_while_mma_was_slow(gpu, tuning, cache=""):
    gpu.set_rules(SLOW_MMA)
    model = gpu.load(cache, TACTICS, tuning)
    gpu.run(model, 1)
    gpu.query(model, "wait_for_tuning")
    gpu.cuda(0, "cuStreamSynchronize", 0)
    gpu.set_rules(FAST_MMA)
    gpu.take_log()
    return model


def test_they_arrive_in_the_background_and_run_only_beside_another_call(gpu):
    def runs_mma(tag, stream):
        """New addresses make the graph update its last kernel."""
        gpu.take_log()
        assert gpu.run(model, tag, stream=stream) == tag
        return "conv_mma" in kernels(
            gpu.take_log(), (Rule.entry[0], "cuGraphExecKernelNodeSetParams")
        )

    model = tuned_while_mma_was_slow(gpu, "background")
    first, second = gpu.stream(), gpu.stream()
    assert not runs_mma(1, first) and not runs_mma(2, second)
    until(lambda: "narrow" in profile(gpu, model))
    gpu.cuda(0, "cuStreamSynchronize", second)
    assert not runs_mma(3, first) and runs_mma(4, second) and runs_mma(5, first)
    gpu.cuda(0, "cuStreamSynchronize", first)
    assert not runs_mma(6, second)


def test_streams_that_take_turns_get_none(gpu):
    model = tuned_while_mma_was_slow(gpu, "background")
    for tag in range(3):
        stream = gpu.stream()
        assert gpu.run(model, tag, stream=stream) == tag
        gpu.cuda(0, "cuStreamSynchronize", stream)
    gpu.query(model, "wait_for_tuning")
    assert not races(gpu.take_log())


def test_with_no_tuning_in_the_background_they_come_on_waiting(gpu):
    model = tuned_while_mma_was_slow(gpu, "wait")
    overlap(gpu, model)
    time.sleep(0.3)
    assert not races(gpu.take_log())
    gpu.query(model, "wait_for_tuning")
    assert profile(gpu, model)["narrow"]["batch"] == 2
    gpu.take_log()
    overlap(gpu, model)
    gpu.query(model, "wait_for_tuning")
    assert not races(gpu.take_log())


@pytest.mark.parametrize(("microseconds", "taken"), [(1, True), (9.9, False), (20, False)])
def test_they_are_taken_only_if_they_are_clearly_faster(gpu, tmp_path, microseconds, taken):
    gpu.set_rules(FAST_MMA)
    gpu.run(gpu.load(tmp_path, TACTICS), 1, batch=8)
    model = tuned_while_mma_was_slow(gpu, "wait", tmp_path)
    gpu.set_rules(Rule(subject="conv_mma", microseconds=microseconds))
    overlap(gpu, model)
    gpu.query(model, "wait_for_tuning")
    assert ("narrow" in profile(gpu, model)) == taken


def test_they_sum_floats_as_the_others_do_before_and_after_waiting(gpu):
    def lanes_of_softmax(schedule):
        (stage,) = (stage for stage in schedule["stages"] if stage["op"] == "softmax")
        return stage["candidates"][0]["knobs"]["lanes"]

    def slow(lanes):
        return Rule(subject=f"int lanes = {lanes};", microseconds=20)

    net = Net(layout="NHWC", any_batch=True)
    x = net.exact_conv(net.round_trip(net.input(net.floats((1, 8, 8, 64))), 2**-5), 256)
    y = net.term(tvm.relax.op.nn.softmax(x.expr, -1), x.value)
    program, tactics = saved_program(net.module(y)), [*TACTICS, "softmax"]
    gpu.run(estimated := gpu.load(tuning="off", program=program), 1)
    first = lanes_of_softmax(profile(gpu, estimated))

    gpu.set_rules(SLOW_MMA, slow(first))
    model = gpu.load("", tactics, "background", program)
    gpu.run(model, 1)
    until(lambda: profile(gpu, model)["stages"][0]["microseconds"])
    gpu.set_rules(FAST_MMA, slow(first))
    until(lambda: overlap(gpu, model) or "narrow" in profile(gpu, model))
    assert lanes_of_softmax(profile(gpu, model)["narrow"]) == first
    gpu.query(model, "wait_for_tuning")
    tuned = profile(gpu, model)
    assert lanes_of_softmax(tuned.get("narrow", tuned)) == lanes_of_softmax(tuned) != first


def test_a_large_batch_fills_the_gpu_alone(gpu):
    model = gpu.load(tactics=TACTICS)
    batch = 2**25 // gpu.image_bytes(model)
    overlap(gpu, model, batch)
    gpu.take_log()
    gpu.query(model, "wait_for_tuning")
    assert not races(gpu.take_log())


def test_with_no_memory_for_them_calls_go_on(gpu):
    model = tuned_while_mma_was_slow(gpu, "wait")
    overlap(gpu, model)
    gpu.set_rules(FAST_MMA, Rule("cuMemAlloc", error=OUT_OF_MEMORY))
    with pytest.raises(MemoryError):
        gpu.query(model, "wait_for_tuning")
    gpu.set_rules(FAST_MMA)
    overlap(gpu, model)
    gpu.query(model, "wait_for_tuning")
    assert "narrow" in profile(gpu, model)
