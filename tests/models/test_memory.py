"""A region's arena is little more than what is live at once, and TVM's ops add no copies."""

import re

import numpy as np
import pytest
import tvm

from support.arena import assert_arena_is_tight
from support.net import Net
from support.texts import parse
from tvm_cudnn_int8._runtime.targets import cuda_target
from tvm_cudnn_int8.importers import import_model


@pytest.mark.parametrize("seed", range(8))
def test_arena_of_a_network_with_long_skips(seed):
    random, net = np.random.default_rng(seed), Net(any_batch=True)
    kept = [net.features(16, 8, 8)]
    for _ in range(14):
        skip = kept.pop(random.integers(len(kept))) if len(kept) > 2 else None
        x = kept[-1] if skip is None else net.concat([kept[-1], skip])
        y = net.exact_conv(net.round_trip(x, 2**-5), int(random.choice([16, 32, 64, 96])))
        kept.append(net.round_trip(y, 2**-5))
    assert_arena_is_tight(net.module(net.concat(kept)))


def test_regions_and_tvms_ops_hand_on_two_buffers():
    steps = (f"c{i} = Conv(a{i}, w)  a{i + 1} = Asinh(c{i})" for i in range(4))
    source = parse(17, "float[n,1,8,8] a0", " ".join(steps), "float[1,1,1,1] w = {2}", "a4")
    code = tvm.compile(import_model(source, None), cuda_target("cuda -libs=cudnn")).as_text()
    calls = [name.removeprefix("vm.builtin.") for name in re.findall(r"call +(\S+)", code)]
    work = [name for name in calls if not re.search("shape|alloc_|check_|null_value", name)]
    assert [name.startswith("cudnn_int8_region") for name in work] == [True, False] * 4
    assert calls.count("alloc_storage") == 3  # the third is the result's
