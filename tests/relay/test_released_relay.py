"""What commit 5dc85b4 exported still opens, and what it offered is still there."""

import inspect

import numpy as np
import pytest
import tvm
from building import executor_for, run

import tvm_cudnn_int8 as ci8
from support.released import unpack_saved_files


@pytest.mark.parametrize("route", ["fusion", "strategy"])
def test_library(route, device, tmp_path):
    saved = unpack_saved_files(tmp_path)
    arrays = np.load(saved / "relay.npz")
    with ci8.options(executor=executor_for(device)):
        library = tvm.runtime.load_module(str(saved / f"relay_{route}.so"))
    np.testing.assert_array_equal(run(library, {"x": arrays["input"]}), arrays["output"])
    report = ci8.relay.report(library)
    assert (report.convs_offloaded, report.int8_products, report.float_products) == (1, 1, 0)


def test_names_and_arguments():
    assert {"DeclinedWarning", "Report", "options", "quantize", "relay"} <= set(ci8.__all__)
    inspect.signature(ci8.relay.partition_for_cudnn_int8).bind(mod=None, params=None)
    inspect.signature(ci8.relay.report).bind(built=None)
