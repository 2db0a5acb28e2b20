"""What commit 5dc85b4 saved still opens, and what it offered is still there."""

import pickle

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8
from support import surface
from support.released import RELEASED, unpack_saved_files
from support.running import stages_of

every_model = pytest.mark.parametrize(("name", "regions"), [("whole", 1), ("split", 2)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpack_saved_files(tmp_path_factory.mktemp("released"))


def check(model, saved, name, regions):
    arrays = np.load(saved / "relax.npz")
    np.testing.assert_array_equal(model(arrays[f"{name}_input"]), arrays[f"{name}_output"])
    report = model.report
    assert (report.convs_total, report.convs_offloaded, report.regions) == (2, 2, regions)
    assert (report.int8_products, report.float_products) == (2, 0)
    assert [node.op for node in report.declined] == ["flip"] * (regions - 1)


@every_model
def test_library(saved, name, regions, device):
    check(ci8.load(saved / f"{name}_{device}.so"), saved, name, regions)


@every_model
def test_pickle_keeps_its_device_and_options_and_pickles_again(saved, name, regions, device):
    model = pickle.loads((saved / f"{name}_{device}.pickle").read_bytes())
    for copy in (model, pickle.loads(pickle.dumps(model))):
        check(copy, saved, name, regions)
        if device == "cuda":
            assert {s["tactic"] for s in stages_of(copy)} <= {"mma", "pointwise"}


def test_library_for_the_gpu_runs_on_the_reference(saved):
    check(ci8.load(saved / "whole_cuda.so", device="cpu"), saved, "whole", 1)


def test_library_in_tvms_own_vm(saved, device):
    place, arrays = tvm.device(device), np.load(saved / "relax.npz")
    library = tvm.runtime.load_module(str(saved / f"split_{device}.so"))
    main = tvm.relax.VirtualMachine(library, place)["main"]
    result = main(tvm.runtime.tensor(arrays["split_input"], place))
    np.testing.assert_array_equal(result.numpy(), arrays["split_output"])


@pytest.mark.parametrize("kind", ["python", "flag", "json"])
def test_every_fact_of_the_public_surface_still_holds(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = (RELEASED / f"{kind}_facts.txt").read_text().splitlines()
    assert sorted(set(released) - set(getattr(surface, f"{kind}_facts")())) == []


@pytest.mark.gpu
def test_fields_of_a_profile(saved):
    (result,) = surface.printed_json(f"bench {saved / 'whole_cuda.so'} --batch 1 --profile")
    (region,) = result["regions"]
    stage = region["stages"][0]
    assert {"environment", "batch", "arena_bytes"} <= set(region)
    assert {"layers", "signature", "tactic", "microseconds", "floor_microseconds"} <= set(stage)
    assert {"tactic", "knobs", "microseconds", "rejection"} <= set(stage["candidates"][0])
