"""A region with open sizes keeps an executor for each of its recent sizes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fake_gpu import ROOT, Rule, kernels, stages

pytestmark = pytest.mark.xdist_group("fake_gpu")
COMPILE = "nvrtcCompileProgram"
PROGRAM = (ROOT / "tests/fixtures/program_v3_open.bin").read_bytes()


def run(gpu, model, buffers, height, stream=0):
    """The fixture joins the image's pixels to those of a map of half its size."""
    shapes = (1, 3, height, 4), (1, 8, height * 4 + (height + 1) // 2 * 2)
    gpu.enqueue_at_sizes(model, (height, 4), *zip(buffers, shapes, strict=True), stream=stream)


def runs_kernels_for_any_size(gpu, model):
    return {"any_size" in stage["candidates"][0]["knobs"] for stage in stages(gpu, model).values()}


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_sizes_leave_device_objects_and_the_cache_bounded(gpu, count, tmp_path):
    model, buffers = gpu.load(tmp_path, tuning="off", program=PROGRAM), gpu.buffers(2)
    for height in range(10, 26):
        run(gpu, model, buffers, height)
    objects, files = gpu.live_objects().total(), set(tmp_path.rglob("*"))
    for height in range(26, 10 + count):
        run(gpu, model, buffers, height)
    assert soon(lambda: gpu.live_objects().total() <= objects)
    assert set(tmp_path.rglob("*")) == files


def test_a_new_size_compiles_and_checks_nothing(gpu):
    model, buffers = gpu.load(tuning="off", program=PROGRAM), gpu.buffers(2)
    run(gpu, model, buffers, 9)
    assert "trial" in kernels(gpu.take_log(), COMPILE)
    for height in (1, 2, 16, 333, 3000):
        run(gpu, model, buffers, height)
        assert runs_kernels_for_any_size(gpu, model) == {True}
    log = gpu.take_log()
    assert not kernels(log, (COMPILE, "cuModuleLoadData"))
    assert "trial" not in kernels(log, "cuLaunchKernelEx")


def test_new_sizes_wait_for_no_tuning_even_to_evict_it(gpu):
    model, buffers = gpu.load(tuning="background", program=PROGRAM), gpu.buffers(2)
    gpu.set_rules(Rule("cuEventElapsedTime", hold=True))
    run(gpu, model, buffers, 9)
    assert gpu.wait_until_held()
    for height in range(10, 30):
        run(gpu, model, buffers, height)
    gpu.release()


def test_a_tuned_size_starts_from_the_cache_and_prepares_for_others(gpu, tmp_path):
    buffers = gpu.buffers(2)
    run(gpu, gpu.load(tmp_path, program=PROGRAM), buffers, 9)
    model = gpu.load(tmp_path, tuning="background", program=PROGRAM)
    gpu.set_rules(Rule(COMPILE, "HAS_OPEN_SIZES", hold=True))
    run(gpu, model, buffers, 9)
    assert runs_kernels_for_any_size(gpu, model) == {False}
    assert gpu.wait_until_held()
    gpu.release()
    run(gpu, model, buffers, 10)


def test_a_layer_whose_only_kernel_fails_for_any_size_is_compiled_for_each(gpu):
    gpu.set_rules(
        Rule(COMPILE, "OPEN_SIZES\n#define FEATURE_LEVEL 90\n#define KERNEL_NAME pool", error=6)
    )
    model = gpu.load(tuning="off", program=PROGRAM)
    run(gpu, model, gpu.buffers(2), 9)
    ran = stages(gpu, model).values()
    assert [s["tactic"] for s in ran if "any_size" not in s["candidates"][0]["knobs"]] == ["pool"]


def test_a_faulty_kernel_for_any_size_never_runs_for_the_caller(gpu):
    def tactics_with(*rules):
        gpu.set_rules(*rules)
        model = gpu.load(tuning="off", program=PROGRAM)
        run(gpu, model, gpu.buffers(2), 9)
        assert runs_kernels_for_any_size(gpu, model) == {True}
        return {stage["tactic"] for stage in stages(gpu, model).values()}

    assert "fma" in tactics_with()
    assert "fma" not in tactics_with(Rule(subject="KERNEL_NAME conv_fma", wrong=True))


def test_a_captured_size_stays_and_a_new_one_cannot_be_captured(gpu):
    model, buffers, stream = gpu.load(tuning="off", program=PROGRAM), gpu.buffers(2), gpu.stream()
    run(gpu, model, buffers, 5, stream)
    gpu.begin_capture(stream)
    with pytest.raises(ValueError, match="call the model once before capturing"):
        run(gpu, model, buffers, 6, stream)
    run(gpu, model, buffers, 5, stream)
    graph = gpu.end_capture(stream)
    for height in range(10, 30):
        run(gpu, model, buffers, height, stream)
    assert gpu.cuda(0, "cuGraphLaunch", graph, stream) == 0
    assert gpu.take_breaches() == []


def test_threads_evict_sizes_that_others_run_and_tune(gpu):
    model = gpu.load(tuning="background", program=PROGRAM)

    def work(first):
        buffers, stream = gpu.buffers(2), gpu.stream()
        for height in range(first, first + 12):
            run(gpu, model, buffers, height, stream)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (2, 8, 14)))
    assert gpu.take_breaches() == []
