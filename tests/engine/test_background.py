"""First calls that do not wait for the tuner, and what it does behind them. On the fake driver."""

import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.cache_files import entries, saved_outcomes
from support.fake_gpu import (
    LAUNCH_OUT_OF_RESOURCES,
    OUT_OF_MEMORY,
    Rule,
    fake_process,
    kernels,
    profile,
    races,
    stages,
    until,
)
from support.make_released_cache import ARCHIVE
from support.processes import run_python
from support.programs import Layers
from tvm_cudnn_int8._tools.cache_files import export_cache, import_cache
from tvm_cudnn_int8.graph.ir.layers import Softmax

pytestmark = pytest.mark.xdist_group("fake_gpu")
FAST_MMA = Rule(subject="conv_mma", microseconds=1)
FAST_CUDNN = Rule(subject="cudnn engine", microseconds=1)
FAST_POINTWISE = Rule(subject="KERNEL_NAME pointwise", microseconds=1)  # ends cuDNN's layers
HOLD_TUNER = Rule("nvrtcCompileProgram", "conv_mma", hold=True)
COMPILE, AMPERE, DENSE = "nvrtcCompileProgram", 1, "t22"


def until_raced(gpu, model):
    """Until the background has put its kernels in place."""
    until(lambda: any(len(stage["candidates"]) > 1 for stage in stages(gpu, model).values()))


def winner(gpu, model):
    return stages(gpu, model)[DENSE]["tactic"]


def softmax_program():
    layers = Layers()
    rows = layers.input(np.zeros((1, 64, 256), np.float32))
    layers.output(layers.add(Softmax(1.0), rows.like(), source=rows))
    return layers.saved()


def test_first_call_compiles_one_candidate_and_its_check_for_each_layer(gpu):
    model = gpu.load(tuning="off")
    assert gpu.run(model, 1) == 1
    log = gpu.take_log()
    compiled = [source for entry, source in log if entry == COMPILE]
    assert sum("conv_split_k" in s for s in compiled) == 2
    assert sum("conv_direct" in s for s in compiled) == 3
    assert kernels(log, COMPILE) == {
        *("stem", "conv_split_k", "pool", "pointwise"),
        *("conv_direct", "trial"),
    }
    assert not races(log) and not profile(gpu, model)["tuned"]


def test_tuning_that_is_off_times_nothing_but_uses_the_caches_choices(gpu, tmp_path):
    gpu.set_rules(FAST_MMA)
    model = gpu.load(tmp_path, tuning="off")
    gpu.run(model, 1)
    gpu.query(model, "wait_for_tuning")
    assert not races(gpu.take_log()) and winner(gpu, model) == "split_k"
    gpu.run(gpu.load(tmp_path), 1)
    gpu.take_log()
    model = gpu.load(tmp_path, tuning="off")
    assert gpu.run(model, 2) == 2 and winner(gpu, model) == "mma" and profile(gpu, model)["tuned"]
    assert "trial" not in kernels(gpu.take_log(), "cuModuleLoadData")


@pytest.mark.parametrize(
    "fault",
    [
        Rule(subject="conv_split_k", wrong=True),
        Rule(subject="conv_split_k", error=LAUNCH_OUT_OF_RESOURCES),
        Rule(COMPILE, "conv_split_k", error=6),
    ],
    ids=["wrong", "fails", "does not compile"],
)
def test_estimate_that_is_faulty_never_runs_for_the_caller(gpu, fault):
    gpu.set_rules(fault)
    model = gpu.load(tuning="off")
    assert [gpu.run(model, tag) for tag in (1, 2)] == [1, 2]
    assert winner(gpu, model) == "wgmma"


def test_layer_that_nothing_can_run_is_named(gpu):
    gpu.set_rules(Rule(COMPILE, "KERNEL_NAME pool", error=6))
    with pytest.raises(RuntimeError, match=r"layer 't\d+'"):
        gpu.run(gpu.load(tuning="off"), 1)


def test_calls_go_on_while_tuning_is_stuck_and_then_get_its_kernels(gpu, tmp_path):
    gpu.set_rules(FAST_MMA, HOLD_TUNER)
    model = gpu.load(tmp_path, tuning="background")
    assert gpu.run(model, 1) == 1 and gpu.wait_until_held()
    assert gpu.run(model, 2, stream=gpu.stream()) == 2 and gpu.run(model, 3, batch=3) == 3
    assert winner(gpu, model) == "split_k"
    gpu.release()
    until(lambda: profile(gpu, model)["tuned"])
    assert gpu.run(model, 4, batch=3) == 4 and winner(gpu, model) == "mma"

    gpu.unload(model)
    gpu.take_log()
    again = gpu.load(tmp_path, tuning="background")
    assert gpu.run(again, 5, batch=3) == 5 and profile(gpu, again)["tuned"]
    assert not kernels(gpu.take_log(), COMPILE)


@pytest.mark.parametrize("batches", [(1, 192), (192, 1)])
def test_far_batch_size_runs_at_once_on_kernels_that_suit_it(gpu, batches):
    """No tuning has come between, since the background is held from the start."""
    gpu.set_rules(HOLD_TUNER)
    for program in (None, softmax_program()):
        model, alone = (gpu.load(tuning=t, program=program) for t in ("background", "off"))
        gpu.run(model, 1, batch=batches[0])
        gpu.run(alone, 1, batch=min(batches[1], 32))
        assert gpu.run(model, 2, batch=batches[1]) == 2
        ran, wanted = (
            [(s["tactic"], s["candidates"][0]["knobs"]) for s in stages(gpu, one).values()]
            for one in (model, alone)
        )
        assert ran == wanted


def test_threads_and_streams_call_through_the_swap(gpu):
    """The fake reports an arena or a kernel that is freed under a run, or shared by two."""
    model = gpu.load(tuning="background")

    def work(thread):
        stream, source, result = gpu.stream(), gpu.buffer(), gpu.buffer()
        tag = calls_after = 0
        while calls_after < 3:
            gpu.write(source, tag := tag + 1, stream=stream)
            gpu.enqueue(model, source, result, stream=stream)
            assert gpu.read(result, stream=stream) == tag
            calls_after += profile(gpu, model)["tuned"]
            time.sleep(0.02)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_background_leaves_a_capture_and_its_graph_alone(gpu):
    gpu.set_rules(FAST_MMA, HOLD_TUNER)
    model, stream, source, result = gpu.load(tuning="background"), gpu.stream(), *gpu.buffers(2)
    gpu.enqueue(model, source, result, stream=stream)
    assert gpu.wait_until_held()
    gpu.begin_capture(stream)
    gpu.enqueue(model, source, result, stream=stream)
    gpu.release()
    until(lambda: winner(gpu, model) == "mma")
    graph = gpu.end_capture(stream)
    assert "cuStreamBeginCapture" not in dict(gpu.take_log())
    gpu.write(source, 9, stream=stream)
    assert gpu.cuda(0, "cuGraphLaunch", graph, stream) == 0
    assert gpu.read(result, stream=stream) == 9


def test_cudnn_is_taken_only_on_waiting_or_at_the_next_load(gpu, tmp_path):
    """It may round otherwise. So a size that comes back after its eviction does not take it."""
    gpu.set_rules(FAST_CUDNN, FAST_POINTWISE, Rule(subject="conv_mma", microseconds=5))
    model = gpu.load(tmp_path, tuning="background")
    gpu.run(model, 1, device=AMPERE)
    until_raced(gpu, model)
    assert winner(gpu, model) == "mma" and not profile(gpu, model)["tuned"]
    assert "cuStreamBeginCapture" not in dict(gpu.take_log())

    next_load = gpu.load(tmp_path, tuning="background")
    assert gpu.run(next_load, 2, device=AMPERE) == 2 and winner(gpu, next_load) == "cudnn"

    gpu.set_rules(FAST_CUDNN, FAST_POINTWISE, Rule("cuEventElapsedTime", hold=True))
    for batch in (*range(17, 25), 2):
        gpu.run(model, 3, batch, AMPERE)
    assert winner(gpu, model) == "mma"
    gpu.release()
    gpu.query(model, "wait_for_tuning")
    assert gpu.run(model, 4, device=AMPERE) == 4 and winner(gpu, model) == "cudnn"


def test_float_sums_keep_their_order_until_the_user_waits(gpu, tmp_path):
    def softmax_knobs(model):
        return stages(gpu, model)["layer1"]["candidates"][0]["knobs"]

    program = softmax_program()
    gpu.run(estimated := gpu.load(tuning="off", program=program), 1)
    first = softmax_knobs(estimated)
    gpu.set_rules(Rule(subject=f"int lanes = {first['lanes']};", microseconds=20))
    model = gpu.load(tmp_path, tuning="background", program=program)
    gpu.run(model, 1)
    until(lambda: stages(gpu, model)["layer0"]["microseconds"] > 0)
    assert softmax_knobs(model) == first and not profile(gpu, model)["tuned"]
    gpu.query(model, "wait_for_tuning")
    assert softmax_knobs(model) != first and gpu.run(model, 2) == 2


def test_new_batch_size_runs_on_the_kernels_that_are_loaded(gpu):
    gpu.set_rules(Rule("cuEventElapsedTime", hold=True))
    model = gpu.load(tuning="background")
    gpu.run(model, 1, batch=1)
    assert gpu.wait_until_held()
    gpu.take_log()
    assert gpu.run(model, 2, batch=2) == 2
    assert not {COMPILE, "cuModuleLoadData"} & set(dict(gpu.take_log()))
    gpu.release()


def test_distant_batch_size_gets_its_own_estimate_before_its_turn_to_tune(gpu):
    gpu.set_rules(Rule("cuEventElapsedTime", hold=True))
    model = gpu.load(tuning="background")
    gpu.run(model, 1, batch=1)
    assert gpu.wait_until_held() and gpu.run(model, 2, batch=8192) == 2
    until(lambda: winner(gpu, model) == "wgmma")
    assert gpu.run(model, 3, batch=8192) == 3
    gpu.release()


def test_many_batch_sizes_leave_memory_and_threads_bounded(gpu):
    gpu.set_rules(Rule("cuEventElapsedTime", hold=True))
    model, counts = gpu.load(tuning="background"), []
    source, result, threads = *gpu.buffers(2), gpu.thread_count()
    for batch in range(64, 128):
        gpu.enqueue(model, source, result, batch)
        assert gpu.wait_until_held()
        counts.append(gpu.live_objects())
    assert counts[-1] == counts[10]
    until(lambda: gpu.thread_count() <= threads + 8 + 1)
    gpu.release()


@pytest.mark.parametrize("entry", [COMPILE, "cuEventElapsedTime"])
def test_unloading_stops_tuning_and_frees_all(gpu, entry):
    gpu.set_rules(Rule(entry, "conv_mma" if entry == COMPILE else "", hold=True))
    model = gpu.load(tuning="background")
    gpu.run(model, 1)
    assert gpu.wait_until_held()
    gpu.release()
    gpu.unload(model)
    assert gpu.live_objects() == {"memory": 2}


def test_failure_in_the_background_is_told_once_and_raised_by_waiting():
    with fake_process() as gpu:
        gpu.set_rules(HOLD_TUNER)
        model = gpu.load(tuning="background")
        gpu.run(model, 1)
        assert gpu.wait_until_held()
        gpu.add_rule(Rule(subject="conv_direct", error=LAUNCH_OUT_OF_RESOURCES))
        gpu.release()
        until(gpu.standard_error)
        assert gpu.run(model, 2) == 2
        with pytest.raises(RuntimeError, match="while tuning layer"):
            gpu.query(model, "wait_for_tuning")
        (line,) = gpu.standard_error().splitlines()
        assert "tuning in the background stopped" in line


def test_full_gpu_stops_the_background_and_not_the_calls(gpu):
    gpu.set_rules(FAST_MMA, HOLD_TUNER)
    model = gpu.load(tuning="background")
    gpu.run(model, 1)
    assert gpu.wait_until_held()
    gpu.take_log()
    gpu.add_rule(Rule("cuMemAlloc", error=OUT_OF_MEMORY))
    gpu.release()
    until(lambda: "cuMemAlloc" in dict(gpu.take_log()))
    assert gpu.run(model, 2) == 2
    gpu.set_rules(FAST_MMA)
    gpu.query(model, "wait_for_tuning")
    assert winner(gpu, model) == "mma"


def test_export_waits_for_the_choices_of_a_running_model(gpu, tmp_path):
    gpu.set_rules(FAST_MMA, HOLD_TUNER)
    gpu.run(gpu.load(tmp_path / "old", tuning="background"), 1)
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(export_cache, tmp_path / "old", tmp_path / "tuned.zip")
        assert gpu.wait_until_held() and not export.done()
        gpu.release()
    assert export.result() == len(zipfile.ZipFile(tmp_path / "tuned.zip").namelist())
    import_cache(tmp_path / "tuned.zip", tmp_path / "new")
    model = gpu.load(tmp_path / "new", tuning="background")
    assert gpu.run(model, 2) == 2 and profile(gpu, model)["tuned"] and winner(gpu, model) == "mma"


def test_tuning_that_was_cut_short_goes_on_where_it_stopped(gpu, tmp_path):
    gpu.set_rules(Rule("cuEventElapsedTime", skip=80, hold=True))
    model = gpu.load(tmp_path, tuning="background")
    gpu.run(model, 1)
    assert gpu.wait_until_held()
    before = entries(tmp_path)
    assert saved_outcomes(tmp_path)
    gpu.release()
    gpu.unload(model)
    gpu.take_log()
    gpu.run(gpu.load(tmp_path, tuning="off"), 2)
    assert not kernels(gpu.take_log(), COMPILE)
    gpu.run(gpu.load(tmp_path), 3)
    assert before.items() <= entries(tmp_path).items()


def test_cudnn_is_not_even_asked_its_version_for_bytes_on_hopper(tmp_path):
    with fake_process() as gpu:
        for tuning in ("off", "wait", "wait"):
            assert gpu.run(gpu.load(tmp_path, tuning=tuning), 1) == 1
        assert not any("cudnn" in entry for entry, _ in gpu.take_log())

        import_cache(ARCHIVE, tmp_path)  # its keys name cuDNN's version
        gpu.run(gpu.load(tmp_path, tuning="off"), 1, batch=64)
        assert "cudnnGetVersion" in dict(gpu.take_log())


def test_process_exits_cleanly_while_the_real_nvrtc_compiles(tmp_path):
    """Its convolutions leave the tuner many seconds of work."""
    code = """
        import time
        from support import fake_gpu
        fake_gpu.STAND_INS.clear()
        gpu = fake_gpu.Host(fake_gpu.build(), fake_gpu.installed_runtime(), 91400)
        gpu.driver.FakeSetHook(None)
        model = gpu.load("cache", tuning="background")
        assert gpu.run(model, 1) == 1
        region = gpu.models[model][gpu.regions[model]["name"]]
        gpu.ffi.register_global_func("keeps_the_model", region)
        time.sleep(0.08)
        print(gpu.query(model, "profile")[0]["tuned"])
    """
    assert run_python(code, tmp_path) == "False\n"
    assert entries(tmp_path / "cache")
    assert not list(tmp_path.glob("cache/v1/partial*"))
