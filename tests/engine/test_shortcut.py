"""Direct calls of a model's one region. On the fake driver, with a function in the VM's place."""

import numpy as np
import pytest

from support.fake_gpu import ROOT, races

pytestmark = pytest.mark.xdist_group("fake_gpu")
OPEN = ROOT / "tests/fixtures/program_v3_open"


@pytest.fixture
def traced(gpu):
    model, (source, result) = gpu.load(), gpu.buffers(2)
    shapes = gpu.shapes(model, 2)
    assert gpu.trace(model, (source, shapes[0]), (result, shapes[1]))
    return shapes


def test_later_calls_reach_the_region_on_their_stream(gpu, traced):
    stream, (source, result) = gpu.stream(), gpu.buffers(2)
    gpu.write(source, 7, stream=stream)
    assert gpu.shortcut(stream, (source, traced[0]), (result, traced[1])) is True
    assert gpu.read(result, stream=stream) == 7
    assert gpu.shortcut(stream, (source, traced[0])) == (7, traced[1])


def test_tensors_that_differ_or_overlap_are_left_to_the_long_way(gpu, traced):
    (source, result), (given, made) = gpu.buffers(2), traced
    gpu.take_log()
    for tensors in (
        [(source, (3, *given[1:])), (result, made)],
        [(source, given), (result, (*made, 1))],
        [(source + 2, given), (result, made)],
        [(source, given, 1), (result, made)],
        [(source, given), (source + 64, made)],
        [(source, given), (result, made), (result + 4096, made)],
    ):
        assert gpu.shortcut(0, *tensors) is None
    assert gpu.take_log() == []


@pytest.mark.parametrize("more", ["runs twice", "returns another", "reads another"])
def test_model_that_does_more_gets_none(gpu, more):
    model, (source, result, other) = gpu.load(), gpu.buffers(3)
    given, made = gpu.shapes(model, 2)
    changes = {
        "runs twice": {"runs": 2},
        "returns another": {"returned": (other, made)},
        "reads another": {"given": (other, given)},
    }
    assert not gpu.trace(model, (source, given), (result, made), **changes[more])


def test_open_sizes_are_passed_on_and_tuned_on_waiting(gpu):
    case = np.load(OPEN.with_suffix(".npz"))
    model = gpu.load(tuning="background", program=OPEN.with_suffix(".bin").read_bytes())
    tensors = list(zip(gpu.buffers(2), (case["input"].shape, case["expected"].shape), strict=True))
    assert gpu.trace(model, *tensors, sizes=case["input"].shape[2:])
    gpu.query(model, "wait_for_tuning")
    assert races(gpu.take_log()) and gpu.query(model, "profile")[0]["tuned"]
    assert [gpu.shortcut(0, *tensors) for _ in range(2)] == [True, True]
    assert "cuGraphLaunch" in dict(gpu.take_log())
