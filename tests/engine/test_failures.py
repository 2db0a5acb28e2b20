"""Candidates that are wrong, fail or cannot be timed, and a GPU that runs out of memory."""

import itertools
import math

import pytest

from support.cache_files import saved_outcomes
from support.fake_gpu import (
    CUDNN_NOT_SUPPORTED,
    CUDNN_OUT_OF_MEMORY,
    ILLEGAL_ADDRESS,
    LAUNCH_OUT_OF_RESOURCES,
    OUT_OF_MEMORY,
    Rule,
    fake_process,
    races,
    stages,
)

pytestmark = pytest.mark.xdist_group("fake_gpu")
FAST_MMA = Rule(subject="conv_mma", microseconds=1)
FAST_SPLIT_K = Rule(subject="conv_split_k", microseconds=5)
NVRTC_FAILED = 6


@pytest.mark.parametrize(
    ("tactic", "device"), [*itertools.product(["mma", "split_k", "direct"], [0, 1]), ("cudnn", 1)]
)
def test_fastest_candidate_wins(gpu, tactic, device):
    fast = ("cudnn engine" if tactic == "cudnn" else f"conv_{tactic}", "KERNEL_NAME pointwise")
    gpu.set_rules(*(Rule(subject=subject, microseconds=1) for subject in fast))
    model = gpu.load()
    assert [gpu.run(model, tag, device=device) for tag in (1, 2)] == [1, 2]
    assert stages(gpu, model)["t22"]["tactic"] == tactic


@pytest.mark.parametrize(("stem", "layers"), [(29, ["t0", "t3", "t8"]), (31, ["t8"])])
def test_layers_are_fused_only_if_that_is_faster(gpu, stem, layers):
    gpu.set_rules(Rule(subject="KERNEL_NAME stem", microseconds=stem))  # the others take 10
    model = gpu.load()
    assert gpu.run(model, 1) == 1
    assert stages(gpu, model)["t8"]["layers"] == layers


@pytest.mark.parametrize(
    ("fault", "rejection"),
    [
        (Rule(subject="conv_mma", microseconds=1, wrong=True), "failed: wrong output"),
        (Rule(subject="conv_mma", skip=3, microseconds=1, wrong=True), "failed: wrong output"),
        (Rule(subject="conv_mma", error=LAUNCH_OUT_OF_RESOURCES), "failed: cuLaunchKernelEx"),
        (Rule(subject="conv_mma", skip=3, error=LAUNCH_OUT_OF_RESOURCES), "failed: cuLaunch"),
        (Rule("nvrtcCompileProgram", "conv_mma", error=NVRTC_FAILED), "failed: NVRTC"),
        (Rule("cuModuleLoadData", "conv_mma", error=ILLEGAL_ADDRESS), "failed: cuModuleLoadData"),
        (Rule(subject="conv_mma", microseconds=0), "failed: an impossible time"),
        (Rule(subject="conv_mma", microseconds=-1), "failed: an impossible time"),
    ],
)
def test_faulty_candidate_is_rejected(gpu, fault, rejection):
    gpu.set_rules(FAST_MMA, FAST_SPLIT_K, fault)
    model = gpu.load()
    assert [gpu.run(model, tag) for tag in (1, 2)] == [1, 2]
    for layer in ("t10", "t22"):
        stage = stages(gpu, model)[layer]
        (mma,) = (c for c in stage["candidates"] if c["tactic"] == "mma")
        assert stage["tactic"] == "split_k" and mma["rejection"].startswith(rejection)


def test_one_stalled_run_does_not_cost_a_candidate_its_win(gpu):
    stall = Rule(subject="conv_split_k", skip=1, times=1, microseconds=5000)
    gpu.set_rules(FAST_SPLIT_K, stall)
    model = gpu.load(tactics=["mma", "split_k"])
    assert gpu.run(model, 1) == 1
    times = [c["microseconds"] for s in stages(gpu, model).values() for c in s["candidates"]]
    assert max(times) < 11


def test_layer_whose_baseline_fails_is_named_and_a_later_call_works(gpu, tmp_path):
    gpu.set_rules(Rule(subject="conv_direct", error=LAUNCH_OUT_OF_RESOURCES))
    model = gpu.load(tmp_path)
    with pytest.raises(RuntimeError, match=r"while tuning layer 't\d+'"):
        gpu.run(model, 1)
    gpu.set_rules()
    assert gpu.run(model, 2) == 2


def test_crash_names_the_tactic_and_saves_no_choice(gpu, tmp_path):
    gpu.set_rules(Rule(subject="conv_mma", crash=True))
    with pytest.raises(RuntimeError, match="tactic 'mma' crashed the GPU context"):
        gpu.run(gpu.load(tmp_path), 1)
    assert saved_outcomes(tmp_path) == []


def test_saved_winner_that_no_longer_builds_is_replaced(gpu, tmp_path):
    gpu.set_rules(FAST_MMA)
    gpu.run(gpu.load(tmp_path), 1)
    gpu.set_rules(FAST_SPLIT_K, Rule("cuModuleLoadData", "conv_mma", error=ILLEGAL_ADDRESS))
    model = gpu.load(tmp_path)
    assert gpu.run(model, 2) == 2 and stages(gpu, model)["t22"]["tactic"] == "split_k"


ALLOCATING = {
    **dict.fromkeys(
        (
            *("cuMemAlloc", "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"),
            *("cuGraphInstantiate", "cuGraphLaunch", "cuGraphExecKernelNodeSetParams"),
            *("cuStreamCreate", "cuStreamBeginCapture", "cuEventCreate", "cuMemcpyHtoDAsync"),
        ),
        OUT_OF_MEMORY,
    ),
    **dict.fromkeys(("cudnnBackendFinalize", "cudnnBackendExecute"), CUDNN_OUT_OF_MEMORY),
}


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("entry", ALLOCATING)
def test_out_of_memory_anywhere_is_a_memory_error_and_passes(gpu, tmp_path, entry, warm):
    """Fails one call of `entry` in turn: the first, the last, and some between."""

    def load(name):
        return gpu.load(tmp_path / ("warm" if warm else name), ["cudnn"])

    def call_twice(model):
        assert gpu.run_from_host(model, 1) == 1 and gpu.run(model, 2) == 2

    # cuDNN's second engine would only be passed over if its workspace did not fit.
    usual = Rule("cudnnBackendFinalize", "engine 1", error=CUDNN_NOT_SUPPORTED)
    gpu.set_rules(usual)
    if warm:
        call_twice(load(""))
    gpu.take_log()
    call_twice(model := load("count"))
    expected = stages(gpu, model)
    gpu.unload(model)  # or the next would share its streams and its pinned memory
    subject = "engine 0" if "cudnn" in entry else ""
    calls = sum(name == entry and subject in about for name, about in gpu.take_log())
    assert calls > 0
    for skip in {*range(0, calls, math.ceil(calls / 6)), calls - 1}:
        gpu.set_rules(usual, Rule(entry, subject, skip, times=1, error=ALLOCATING[entry]))
        model = load(str(skip))
        with pytest.raises(MemoryError, match="use a smaller batch"):
            call_twice(model)
        call_twice(model)
        assert stages(gpu, model) == expected
        gpu.unload(model)
    assert not any("failures" in o for folder in tmp_path.iterdir() for o in saved_outcomes(folder))


def test_no_memory_for_a_context_or_for_cudnns_handle():
    with fake_process() as gpu:
        model = gpu.load(tactics=["cudnn"])
        for entry, error in (
            ("cuDevicePrimaryCtxRetain", OUT_OF_MEMORY),
            ("cudnnCreate", CUDNN_OUT_OF_MEMORY),
        ):
            gpu.set_rules(Rule(entry, error=error))
            with pytest.raises(MemoryError):
                gpu.run(model, 1)
        gpu.set_rules()
        assert gpu.run(model, 2) == 2


@pytest.mark.parametrize("entry", ["cuMemAlloc", "cuGraphInstantiate"])
def test_other_batch_sizes_make_room_for_a_new_one(gpu, tmp_path, entry):
    gpu.run(other := gpu.load(tmp_path), 1, batch=4)
    gpu.unload(other)
    model = gpu.load(tmp_path)
    gpu.run(model, 1, batch=1)
    gpu.set_rules(Rule(entry, times=1, error=OUT_OF_MEMORY))
    gpu.take_log()
    assert gpu.run(model, 2, batch=4) == 2 and not races(gpu.take_log())
    assert gpu.live_objects()["executable graph"] == 1
    assert gpu.run(model, 3, batch=1) == 3
