"""The tuner and its use of the cache."""

import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm.support.nvcc import compile_cuda

import tvm_cudnn_int8 as ci8
from support.attention import Case
from support.cache_files import digest, entries, plant
from support.models import residual_net
from support.net import Net
from support.processes import child_environment
from support.running import assert_meets_contract, stages_of

pytestmark = pytest.mark.gpu


def run_with_cache(folder, tactics=("mma", "cudnn")):
    net, y = residual_net()
    with ci8.options(cache_dir=folder, tactics=tactics):
        model = ci8.compile(net.module(y))
    np.testing.assert_array_equal(model(*net.arrays), y.value)
    return stages_of(model)


def test_fastest_correct_candidate_wins(tmp_path):
    for stage in run_with_cache(tmp_path)[1:]:
        usable = [c for c in stage["candidates"] if not c["rejection"]]
        assert {c["tactic"] for c in usable} == {"mma", "cudnn"}
        assert 0 < stage["microseconds"] == min(c["microseconds"] for c in usable)


@pytest.mark.parametrize("tactic", ["mma", "cudnn"])
def test_warm_cache_repeats_the_choices_and_compiles_nothing(tmp_path, tactic):
    first = run_with_cache(tmp_path, [tactic])
    before = entries(tmp_path)
    assert run_with_cache(tmp_path, [tactic]) == first
    assert before and entries(tmp_path) == before


SAVED_OUTCOME = {
    "tactic": "split_k",
    "knobs": {"rows": 16, "channels": 8, "warps": 1},
    "microseconds": 123.0,
    "rejection": "",
}


def single_convolution(folder):
    """A model that has not run yet, and the key of its convolution's choice."""
    net = Net()
    y = net.conv(net.input(net.bytes((1, 16, 4, 4))), net.constant(net.bytes((16, 16, 1, 1))))
    with ci8.options(tactics=["split_k"]):
        probe = ci8.compile(net.module(y))
        with ci8.options(cache_dir=folder):
            model = ci8.compile(net.module(y))
    probe(*net.arrays)
    environment = probe._query("profile")[0]["environment"]
    conv = "conv 1x1 stride 1,1 dilation 1,1 pad 0,0,0,0 groups 1"
    layer = f"int8[4,4,16] -> {conv} -> int32[4,4,16 nchw]"
    return net, y, model, f"choice {environment}\nbatch 1\n{layer}\nsplit_k "


@pytest.mark.parametrize("foreign", [False, True])
def test_format_1_choice_is_obeyed_unless_it_is_another_gpus(tmp_path, foreign):
    net, y, model, key = single_convolution(tmp_path)
    plant(
        tmp_path,
        key.replace("choice ", "choice other") if foreign else key,
        json.dumps([SAVED_OUTCOME]).encode(),
    )
    np.testing.assert_array_equal(model(*net.arrays), y.value)
    assert (stages_of(model)[-1]["candidates"] == [SAVED_OUTCOME]) != foreign


@pytest.mark.parametrize("tactic", ["mma", "cudnn"])
def test_nearby_batch_checks_the_winner_alone(tmp_path, tactic):
    net, y = residual_net(batch=8, any_batch=True)
    with ci8.options(cache_dir=tmp_path, tactics=[tactic]):
        model = ci8.compile(net.module(y))
    tried = {}
    for batch in (8, 5, 4):
        np.testing.assert_array_equal(model(net.arrays[0][:batch]), y.value[:batch])
        tried[batch] = [c["knobs"] for c in stages_of(model)[1]["candidates"] if not c["rejection"]]
    assert tried[5] == tried[8][:1]
    assert len(tried[8]) > 1 and len(tried[4]) > 1


def test_damaged_cache_is_rebuilt(tmp_path):
    run_with_cache(tmp_path, ["mma"])
    damaged = {path: path.read_bytes()[:-9] for path in entries(tmp_path)}
    for path, contents in damaged.items():
        path.write_bytes(contents)
    run_with_cache(tmp_path, ["mma"])
    assert all(path.read_bytes() != contents for path, contents in damaged.items())


def test_unusable_cache_costs_time_only(tmp_path):
    (tmp_path / "file").touch()
    assert run_with_cache(tmp_path / "file" / "cache", ["mma"])


def compile_with_planted_kernel(folder, tactics, victim, code):
    """The cache is given `code` in place of each kernel of one tactic."""
    net, y = residual_net()
    with ci8.options(cache_dir=folder, tactics=tactics):
        model = ci8.compile(net.module(y))
    architecture = int(tvm.cuda(0).compute_version.replace(".", ""))
    cubin = compile_cuda(
        f'extern "C" __global__ {code}', "cubin", f"sm_{architecture}", compiler="nvrtc"
    )
    with ci8.options(tactics=[victim]):
        kernels = ci8.compile(net.module(y))._query("compile_kernels", 2, architecture, 99)
    assert {kernel["tactic"] for kernel in kernels} == {victim}
    for kernel in kernels:
        plant(folder, kernel["cache_key"], bytes(cubin))
    return model, net.arrays[0], y.value


def test_fast_candidate_with_a_wrong_output_is_rejected(tmp_path):
    model, x, y = compile_with_planted_kernel(
        tmp_path, ["mma", "direct"], "mma", "void conv_mma() {}"
    )
    np.testing.assert_array_equal(model(x), y)
    for stage in stages_of(model)[1:]:
        assert stage["tactic"] == "direct"
        assert any("wrong output" in c["rejection"] for c in stage["candidates"])


def test_another_tactic_steps_in_when_every_candidate_fails(tmp_path):
    model, x, y = compile_with_planted_kernel(tmp_path, ["mma"], "mma", "void misnamed() {}")
    np.testing.assert_array_equal(model(x), y)
    assert "mma" not in {stage["tactic"] for stage in stages_of(model)}


def test_layer_that_cannot_be_tuned_is_named(tmp_path):
    model, x, _ = compile_with_planted_kernel(tmp_path, ["mma"], "direct", "void misnamed() {}")
    with pytest.raises(RuntimeError, match=r"while tuning layer 't\d+'"):
        model(x)


def test_saved_choice_with_a_negative_time_is_tuned_again(tmp_path):
    net, y, model, key = single_convolution(tmp_path)
    plant(tmp_path, key, json.dumps([{**SAVED_OUTCOME, "microseconds": -1000.0}]).encode())
    np.testing.assert_array_equal(model(*net.arrays), y.value)
    assert all(
        c["microseconds"] > 0 for c in stages_of(model)[-1]["candidates"] if not c["rejection"]
    )


def test_progress_shows_on_a_terminal_and_ctrl_c_stops_tuning(tmp_path):
    code = """if True:
        import tvm_cudnn_int8 as ci8
        from support.models import residual_net
        net, y = residual_net()
        try:
            ci8.compile(net.module(y))(*net.arrays)
        except KeyboardInterrupt:
            print("interrupted")
    """
    screen, terminal = pty.openpty()
    environment = child_environment(TVM_CUDNN_INT8_CACHE_DIR=str(tmp_path))
    # A shell starts background jobs with SIGINT ignored, and the child would inherit that.
    command = ["env", "--default-signal=INT", sys.executable, "-c", code]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=terminal
    ) as child:
        os.close(terminal)
        shown = b""
        while b"compiling candidates 0/" not in shown:
            shown += os.read(screen, 4096)
        child.send_signal(signal.SIGINT)
        assert child.stdout.read() == b"interrupted\n"
    os.close(screen)
    assert not any(b'"tactic"' in path.read_bytes()[:4096] for path in entries(tmp_path))


def test_layer_that_cudnn_cannot_run_gets_another_tactic():
    net = Net()
    y = net.conv_layer(net.quantized_input(1, 6, 8, 8), 6, (3, 3), groups=6)
    with ci8.options(tactics=["cudnn"]):
        model = ci8.compile(net.module(y))
    assert_meets_contract(model(*net.arrays), y.value, roundings=0)
    assert stages_of(model)[-1]["tactic"] in ("depthwise", "direct")


def test_tf32_opens_more_engines_and_is_cached_apart(tmp_path):
    net = Net()
    y = net.conv(net.input(net.floats((4, 64, 16, 16))), net.constant(net.floats((64, 64, 3, 3))))
    engines = {}
    for tf32, tolerance in ((True, 2**-10), (False, 1e-5)):
        with ci8.options(tactics=["cudnn"], cache_dir=tmp_path, tf32=tf32):
            model = ci8.compile(net.module(y))
        assert np.abs(model(*net.arrays) - y.value).max() <= tolerance * np.abs(y.value).max()
        assert stages_of(model)[-1]["tactic"] == "cudnn"
        engines[tf32] = {c["knobs"]["engine"] for c in stages_of(model)[-1]["candidates"]}
    assert engines[True] - engines[False]


def test_attention_that_forgets_a_zero_point_is_rejected(tmp_path):
    """Its check is wider than a convolution's, since its weights may be rounded to float16."""
    architecture = int(tvm.cuda(0).compute_version.replace(".", ""))
    plain, shifted = (Case(2, 64, 197, 64, zero_points=(z, 0, 0)).build(2) for z in (0, 20))

    def keys_of(layers):
        kernels = layers.compile_kernels(architecture, 99)
        return [kernel["cache_key"] for kernel in kernels if kernel["tactic"] == "attention_mma"]

    with ci8.options(cache_dir=tmp_path):
        plain.run("cuda")
        for source, victim in zip(keys_of(plain), keys_of(shifted), strict=True):
            entry = (tmp_path / "v1" / digest(source.encode())).read_bytes()
            plant(tmp_path, victim, entry.partition(b"\n")[2])
        with pytest.raises(AssertionError, match="wrong output"):
            shifted.run("cuda")
    assert "attention_mma" not in {stage["tactic"] for stage in shifted.stages}
