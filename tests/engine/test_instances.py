"""Instances and queues: graphs, streams, threads, capture and two devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fake_gpu import LAUNCH_OUT_OF_RESOURCES, OUT_OF_MEMORY, Rule, races, stages

pytestmark = pytest.mark.xdist_group("fake_gpu")
INVALID_VALUE = 1


def entries_called(gpu):
    return [entry for entry, _ in gpu.take_log()]


def test_fake_notices_a_race_a_dead_address_another_devices_memory_and_a_leak(gpu):
    first, second, buffer = gpu.stream(), gpu.stream(), gpu.buffer()
    gpu.write(buffer, 1, stream=first)
    gpu.read(buffer, stream=second)
    gpu.read(buffer + 2**20)
    gpu.read(buffer, device=1)
    race, outside, foreign = gpu.take_breaches()
    assert "races" in race and "outside" in outside and "another device" in foreign
    assert gpu.live_objects() == {"stream": 2, "memory": 1}


@pytest.mark.parametrize("tactics", [[], ["cudnn"]])
def test_later_calls_launch_one_graph_and_repoint_only_what_moved(gpu, tactics):
    model, (source, result, other) = gpu.load(tactics=tactics), [gpu.buffer() for _ in range(3)]
    gpu.enqueue(model, source, result)
    for tag, target, moves in ((1, result, False), (2, other, True), (3, other, False)):
        gpu.write(source, tag)
        gpu.take_log()
        gpu.enqueue(model, source, target)
        called = entries_called(gpu)
        assert gpu.read(target) == tag
        assert called.count("cuGraphLaunch") == 1 and "cuLaunchKernelEx" not in called
        assert ("cuGraphExecKernelNodeSetParams" in called) == moves
    assert gpu.read(result) == 1


def test_failed_update_of_the_graph_leaves_no_stale_address(gpu):
    model, (source, result) = gpu.load(tactics=["cudnn"]), [gpu.buffer() for _ in range(2)]
    gpu.enqueue(model, source, result)
    gpu.set_rules(Rule("cuGraphExecKernelNodeSetParams", skip=1, error=INVALID_VALUE))
    with pytest.raises(RuntimeError, match="cuGraphExecKernelNodeSetParams"):
        gpu.run(model, 1)
    gpu.set_rules()
    gpu.write(source, 2)
    gpu.enqueue(model, source, result)
    assert gpu.read(result) == 2


@pytest.mark.parametrize("tactics", [[], ["cudnn"]])
def test_first_run_that_fails_half_way_is_waited_for_and_can_be_repeated(gpu, tmp_path, tactics):
    gpu.run(gpu.load(tmp_path, tactics), 1)
    model = gpu.load(tmp_path, tactics)
    gpu.set_rules(Rule("cuLaunchKernelEx", skip=2, times=1, error=LAUNCH_OUT_OF_RESOURCES))
    with pytest.raises(RuntimeError, match=r"cuLaunchKernelEx|cuGraphAddKernelNode"):
        gpu.run(model, 2, stream=gpu.stream())
    assert gpu.run(model, 3, stream=gpu.stream()) == 3


def test_threads_streams_batch_sizes_and_devices_share_one_model(gpu, tmp_path):
    """The fake reports any two uses of an arena that no event orders."""

    def work(thread):
        device = thread % 2
        stream, tags = gpu.stream(device), range(100 * thread, 100 * thread + 12)
        assert [gpu.run(model, tag, 1 + tag % 3, device, stream) for tag in tags] == list(tags)

    model = gpu.load(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert gpu.live_objects()["executable graph"] == 2 * 3 * 3  # a lane for each stream


def test_each_device_is_tuned_for_itself(gpu, tmp_path):
    model = gpu.load(tmp_path)
    for device in (0, 1):
        gpu.take_log()
        assert gpu.run(model, 5, device=device) == 5 and races(gpu.take_log())
        tactics = {c["tactic"] for c in stages(gpu, model)["t22"]["candidates"]}
        assert ("wgmma" in tactics) == (device == 0)


@pytest.mark.parametrize("entry", ["nvrtcCompileProgram", "cuEventElapsedTime"])
def test_tuning_does_not_block_calls_at_tuned_sizes(gpu, entry):
    model = gpu.load()
    gpu.run(model, 1, batch=1)
    gpu.set_rules(Rule(entry, hold=True))
    with ThreadPoolExecutor(3) as pool:
        try:
            tuning = [pool.submit(gpu.run, model, tag, 64, 0, gpu.stream()) for tag in (2, 3)]
            assert gpu.wait_until_held()
            assert pool.submit(gpu.run, model, 4, 1).result(timeout=30) == 4
            assert not any(call.done() for call in tuning)
        finally:
            gpu.release()
    assert [call.result() for call in tuning] == [2, 3]
    assert gpu.live_objects()["executable graph"] == 1 + 2


def test_callers_graph_outlasts_other_batch_sizes(gpu, tmp_path):
    model, stream, source, result = gpu.load(tmp_path), gpu.stream(), gpu.buffer(), gpu.buffer()
    gpu.enqueue(model, source, result, stream=stream)
    gpu.begin_capture(stream)
    gpu.enqueue(model, source, result, stream=stream)
    graph = gpu.end_capture(stream)
    for batch in range(17, 29):
        assert gpu.run(model, batch, batch) == batch
    assert gpu.live_objects()["executable graph"] == 8 + 2  # the captured size's, and the caller's
    gpu.write(source, 9, stream=stream)
    assert gpu.cuda(0, "cuGraphLaunch", graph, stream) == 0
    assert gpu.read(result, stream=stream) == 9


def test_callers_graphs_and_plain_calls_may_overlap(gpu):
    model, graphs = gpu.load(), []
    gpu.run(model, 1)
    for tag in (2, 3):
        stream, source, result = gpu.stream(), gpu.buffer(), gpu.buffer()
        gpu.write(source, tag, stream=stream)
        gpu.begin_capture(stream)
        gpu.enqueue(model, source, result, stream=stream)
        graphs.append((gpu.end_capture(stream), stream, result))
    for graph, stream, _ in graphs:
        gpu.cuda(0, "cuGraphLaunch", graph, stream)
    assert gpu.run(model, 4) == 4
    assert [gpu.read(result, stream=stream) for _, stream, result in graphs] == [2, 3]


def test_first_call_under_capture_is_refused_and_spoils_nothing(gpu):
    model, stream, source, result = gpu.load(), gpu.stream(), gpu.buffer(), gpu.buffer()
    gpu.begin_capture(stream)
    with pytest.raises(ValueError, match="call the model once before capturing"):
        gpu.enqueue(model, source, result, stream=stream)
    assert gpu.end_capture(stream)


def test_tuning_and_freeing_leave_another_streams_capture_alone(gpu):
    model, captured, stream = gpu.load(), gpu.stream(), gpu.stream()
    source, result = gpu.buffer(), gpu.buffer()
    gpu.begin_capture(captured)
    gpu.enqueue(model, source, result, stream=stream)
    gpu.unload(model)
    assert gpu.end_capture(captured)
    assert "module" not in gpu.live_objects()


def test_streams_overlap_in_lanes_that_share_kernels_and_weights(gpu):
    model, streams = gpu.load(), [gpu.stream() for _ in range(12)]
    source, results = gpu.buffer(), [gpu.buffer() for _ in streams]
    gpu.write(source, 5)
    gpu.enqueue(model, source, results[0])
    gpu.cuda(0, "cuStreamSynchronize", 0)
    before = gpu.live_objects()
    for stream, result in zip(streams, results, strict=True):
        gpu.enqueue(model, source, result, stream=stream)
    lanes = ("memory", "event", "graph", "executable graph")
    assert gpu.live_objects() - before == dict.fromkeys(lanes, 7)
    assert [gpu.read(r, stream=s) for r, s in zip(results, streams, strict=True)] == [5] * 12


@pytest.mark.parametrize(("lanes_of_second", "ordered"), [(1, False), (0, True)])
def test_second_stream_waits_for_the_first_only_if_it_gets_no_lane(gpu, lanes_of_second, ordered):
    model, first, second = gpu.load(), gpu.stream(), gpu.stream()
    source, result, other_source, other_result = (gpu.buffer() for _ in range(4))
    gpu.enqueue(model, source, result, stream=first)
    gpu.set_rules(Rule("cuMemAlloc", skip=lanes_of_second, error=OUT_OF_MEMORY))
    gpu.enqueue(model, other_source, other_result, stream=second)
    gpu.read(result, stream=second)  # a race, unless the second call was behind the first
    assert (gpu.take_breaches() == []) == ordered


def test_stream_takes_over_a_lane_that_has_fallen_idle(gpu):
    model = gpu.load()
    for tag in range(5):
        stream = gpu.stream()
        assert gpu.run(model, tag, stream=stream) == tag
        gpu.cuda(0, "cuStreamSynchronize", stream)
    assert gpu.live_objects()["executable graph"] == 1


@pytest.mark.parametrize(("tactics", "captures"), [([], 0), (["cudnn"], 1)])
def test_nothing_is_captured_but_the_first_lane_of_cudnns(gpu, tactics, captures):
    """While a capture lasts, any thread that synchronizes the device gets an error."""
    model = gpu.load(tactics=tactics)
    for tag in range(3):
        assert gpu.run(model, tag, stream=gpu.stream()) == tag
    assert entries_called(gpu).count("cuStreamBeginCapture") == captures


def test_host_arrays_go_through_a_bounded_stock_of_pinned_memory(gpu):
    """The fake reports a chunk that is reused before its copy has been waited for."""
    model = gpu.load(tactics=["mma"])
    batch = 2**27 // gpu.image_bytes(model)
    with ThreadPoolExecutor(3) as pool:
        tags = list(pool.map(lambda tag: gpu.run_from_host(model, tag, batch), range(3)))
    assert tags == [0, 1, 2]
    assert 64 <= gpu.live_objects()["pinned memory"] <= 64 + 3 * 8
