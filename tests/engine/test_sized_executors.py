"""A region with open sizes keeps an executor for each of its recent sizes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fake_gpu import ROOT

pytestmark = pytest.mark.xdist_group("fake_gpu")
PROGRAM = (ROOT / "tests/fixtures/program_v3_open.bin").read_bytes()


def run(gpu, model, buffers, height, stream=0):
    """The fixture joins the image's pixels to those of a map of half its size."""
    shapes = (1, 3, height, 4), (1, 8, height * 4 + (height + 1) // 2 * 2)
    gpu.enqueue_at_sizes(model, (height, 4), *zip(buffers, shapes, strict=True), stream=stream)


def test_many_sizes_leave_device_objects_bounded(gpu):
    model, buffers = gpu.load(tuning="off", program=PROGRAM), gpu.buffers(2)
    counts = []
    for height in range(10, 70):
        run(gpu, model, buffers, height)
        counts.append(gpu.live_objects().total())
    assert counts[0] < counts[15] and max(counts[30:]) <= 1.1 * counts[15]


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
