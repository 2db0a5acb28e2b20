"""The target alone switches the plugin on, and what we decline still gives the right answer."""

import warnings

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.models import residual_net
from support.net import Net
from support.processes import run_python
from support.running import assert_meets_contract
from tvm_cudnn_int8._runtime.cuda_wheels import wheel_folders


def target(**more):
    return tvm.target.Target({"kind": "cuda", "arch": "sm_80", **more})


def run_in_vm(executable, arrays, device):
    main = relax.VirtualMachine(executable, device)["main"]
    return main(*(tvm.runtime.tensor(array, device) for array in arrays)).numpy()


def is_offloaded(executable):
    return "cudnn_int8_region" in executable.as_text()


def test_target_alone_offloads_without_an_import(tmp_path):
    net, y = residual_net()
    code = """
        import tvm
        from support.models import residual_net
        net, y = residual_net()
        mod = net.module(y)
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_80", "libs": ["cudnn"]})
        tvm.compile(mod, target).export_library("plain.so")
    """
    run_python(code, tmp_path)
    model = ci8.load(tmp_path / "plain.so", device="cpu")
    assert (model.report.convs_offloaded, model.report.regions) == (2, 1)
    np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_without_cudnn_in_the_target_tvm_is_unchanged(tmp_path):
    code = """
        import sys, tvm
        from tvm.backend import _autoload_backends
        _autoload_backends._load_builtin_backends()
        from support.models import residual_net
        net, y = residual_net()
        mod = net.module(y)
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_80", "libs": ["cublas"]})
        print("tvm_cudnn_int8" in sys.modules)
        print(tvm.relax.get_default_pipeline(target)(mod).script())
    """
    loaded, with_plugin = run_python(code, tmp_path).split("\n", 1)
    absent, stock = run_python(code, tmp_path, TVM_DEVICE_BACKEND_AUTOLOAD="0").split("\n", 1)
    assert (loaded, absent) == ("True", "False")
    assert "conv2d" in stock and with_plugin == stock


@pytest.mark.parametrize(
    "first", ["tvm_cudnn_int8", "tvm_cudnn_int8.relax", "tvm_cudnn_int8._api", "tvm"]
)
def test_any_import_order_installs_the_hook(first, tmp_path):
    code = f"""
        import warnings
        warnings.filterwarnings("error", "Failed to autoload")
        import {first}
        import tvm
        target = tvm.target.Target({{"kind": "cuda", "arch": "sm_80", "libs": ["cudnn"]}})
        print(*(p.info.name for p in tvm.relax.pipeline.library_dispatch_passes(target)))
    """
    assert run_python(code, tmp_path).split().count("PartitionForCudnnInt8") == 1


def test_options_reach_tvm_compile():
    net, y = residual_net()
    with ci8.options(executor="reference"):
        executable = tvm.compile(net.module(y), target(libs=["cudnn"]))
    assert is_offloaded(executable)
    np.testing.assert_array_equal(run_in_vm(executable, net.arrays, tvm.cpu()), y.value)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda", "cpu"])
def test_tvm_compile_runs_on_the_gpu_from_device_or_host_tensors(where):
    net, y = residual_net()
    executable = tvm.compile(net.module(y), tvm.target.Target({"kind": "cuda", "libs": ["cudnn"]}))
    np.testing.assert_array_equal(run_in_vm(executable, net.arrays, tvm.device(where)), y.value)
    assert "cuDNN" in executable.mod.get_function("cudnn_int8.profile", True)()


@pytest.mark.gpu
def test_reference_executor_between_tvms_cuda_kernels():
    net, y = residual_net()
    y = net.asinh(y)
    with ci8.options(executor="reference"):
        executable = tvm.compile(
            net.module(y), tvm.target.Target({"kind": "cuda", "libs": ["cudnn"]})
        )
    assert is_offloaded(executable)
    assert_meets_contract(run_in_vm(executable, net.arrays, tvm.cuda(0)), y.value, roundings=0)


def test_tvm_compiles_its_own_kernels_with_wheels_alone(tmp_path):
    if not any((folder / "cccl").is_dir() for folder in wheel_folders("cu13/include")):
        pytest.skip("the CCCL wheel is not installed")
    code = """
        import os, tvm
        from tvm.support import nvcc
        exists = os.path.exists
        os.path.exists = lambda path: not str(path).startswith("/usr/local/cuda") and exists(path)
        os.environ.pop("CUDA_PATH", None)
        source = '#include <cuda_fp16.h>\\nextern "C" __global__ void k(half* x) { *x = 1.f; }'
        cubin = nvcc.compile_cuda(source, "cubin", "sm_80", compiler="nvrtc")
        print(nvcc.find_cuda_path(), cubin[:4])
    """
    (tmp_path / "which").symlink_to("/bin/false")
    printed = run_python(code, tmp_path, PATH=str(tmp_path))
    assert "tvm_cudnn_int8_" in printed and "ELF" in printed


def test_hand_built_pipeline():
    net, y = residual_net()
    original = net.module(y)
    before = original.script()
    with ci8.options(executor="reference"):
        mod = ci8.relax.partition_for_cudnn_int8(original)
    assert original.script() == before
    assert "conv2d" not in mod.script()
    assert ci8.relax.partition_for_cudnn_int8(mod).same_as(mod)
    executable = tvm.compile(relax.transform.RunCodegen()(mod), tvm.target.Target("llvm"))
    np.testing.assert_array_equal(run_in_vm(executable, net.arrays, tvm.cpu()), y.value)


@pytest.mark.parametrize(
    "spelling",
    [
        "cuda -model=t4 -libs=cudnn",
        "cuda -arch=sm_86 -libs=cudnn,cublas",
        "nvidia/geforce-rtx-2080-ti",
        "nvidia/nvidia-a100 -libs=cudnn",
        {"kind": "cuda", "arch": "sm_90", "libs": ["cudnn"]},
        '{"kind": "cuda"}',
        tvm.target.Target("nvidia/nvidia-h100"),
    ],
    ids=str,
)
def test_ways_to_name_a_target(spelling, tmp_path):
    net, y = residual_net()
    model = ci8.compile(net.module(net.asinh(y)), spelling)
    model.save(tmp_path / "model.so")
    assert (model.report.convs_offloaded, len(model.report.declined)) == (2, 1)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("llvm", "must be a CUDA one"), ("cuda libs", "-name=value"), ("nvidia/none", "no target")],
)
def test_wrong_targets(spelling, message):
    net, y = residual_net()
    with pytest.raises(ValueError, match=message):
        ci8.compile(net.module(y), spelling)


def test_foreign_op_splits_a_region_around_a_skip(device, tmp_path):
    net, y = residual_net(any_batch=True)
    weights = net.dequantize(net.constant(net.bytes((16, 16, 1, 1))), 2**-9)
    z = net.add(net.conv(net.round_trip(net.asinh(y), 2**-7), weights), y)
    ci8.compile(net.module(z), device=device).save(tmp_path / "model.so")
    model = ci8.load(tmp_path / "model.so")
    assert (model.report.convs_offloaded, model.report.regions) == (3, 2)
    assert [(node.op, node.reason) for node in model.report.declined] == [
        ("asinh", "the engine has no such op")
    ]
    assert_meets_contract(model(*net.arrays), z.value, roundings=0)


def scales_by_input_channel(net, x):
    scales = net.random.uniform(0.01, 0.02, 16)
    return net.conv(x, net.dequantize(net.constant(net.bytes((16, 16, 1, 1))), scales, axis=1))


def negative_scale(net, x):
    return net.conv(x, net.dequantize(net.constant(net.bytes((4, 16, 1, 1))), -0.01))


def shifted_weights_at_run_time(net, x):
    return net.conv(x, net.dequantize(net.input(net.bytes((4, 16, 1, 1))), 0.01, 3))


def input_scaled_by_channel(net, x):
    scales = 2.0 ** net.random.integers(-5, -3, 16)
    x = net.dequantize(net.quantize(x, scales, axis=1), scales, axis=1)
    return net.conv_layer(x, 4)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (scales_by_input_channel, "not by output channel"),
        (negative_scale, "valid scale"),
        (shifted_weights_at_run_time, "not constants"),
        (input_scaled_by_channel, "one scale"),
    ],
)
def test_quantized_convolution_in_float_warns_once_and_is_still_right(device, build, reason):
    net, x = residual_net()
    y = build(net, x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = ci8.compile(net.module(y), device=device)
    (warning,) = (w for w in caught if w.category is ci8.DeclinedWarning)
    assert "runs in float" in str(warning.message) and reason in str(warning.message)
    assert (model.report.convs_offloaded, model.report.convs_total) == (3, 3)
    assert_meets_contract(model(*net.arrays), y.value, roundings=0)


def test_declined_convolution_warns_once_and_is_still_right(device):
    net, x = residual_net()
    y = net.conv(net.quantize(x, 2**-5), net.input(net.bytes((4, 16, 1, 1), "uint8")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = ci8.compile(net.module(y), device=device)
    (warning,) = (w for w in caught if w.category is ci8.DeclinedWarning)
    assert "left to TVM: its weights are neither constants nor int8" in str(warning.message)
    assert (model.report.convs_offloaded, model.report.convs_total) == (2, 3)
    np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_sums_that_could_overflow_are_not_taken_in_int32():
    net = Net()
    x = net.dequantize(net.input(np.full((1, 140_000, 1, 1), -128, np.int8)), 1.0)
    y = net.conv(x, net.dequantize(net.constant(np.full((1, 140_000, 1, 1), -128, np.int8)), 1.0))
    with pytest.warns(ci8.DeclinedWarning, match="overflow"):
        model = ci8.compile(net.module(y), device="cpu")
    assert model(*net.arrays).item() == y.value.item() > 2**31


@pytest.mark.parametrize("scale", [0.0, -0.5, np.nan, np.inf])
def test_invalid_activation_scale_is_declined_with_its_reason(scale):
    net = Net()
    with np.errstate(invalid="ignore"):
        y = net.conv_layer(net.dequantize(net.input(net.bytes((1, 16, 2, 2))), scale), 4)
    with pytest.warns(ci8.DeclinedWarning, match="its scale is not a positive number"):
        model = ci8.compile(net.module(y), device="cpu")
    assert [node.op for node in model.report.declined] == ["dequantize"]


def test_image_beyond_the_size_limit_is_declined():
    x = relax.Var("x", relax.TensorType((1, 16, 2**14, 2**13), "int8"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        weights = relax.const(np.ones((1, 16, 1, 1), np.int8))
        builder.emit_func_output(relax.op.nn.conv2d(x, weights, out_dtype="int32"))
    with pytest.warns(ci8.DeclinedWarning, match=r"2\^31 elements or more"):
        ci8.relax.partition_for_cudnn_int8(builder.get())


def test_model_without_a_convolution_is_left_alone(device):
    net = Net()
    y = net.relu(net.pool("max", net.input(net.floats((1, 16, 4, 4))), (2, 2), (2, 2)))
    model = ci8.compile(net.module(y), device=device)
    assert (model.report.regions, len(model.report.declined)) == (0, 2)
    np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_tuples_that_tvm_keeps_parts_of(device):
    """One split has a part on either side, and one lies wholly behind a foreign op."""
    net, y = residual_net()
    ours, theirs = net.split(y, 2)
    outputs = net.exact_conv(ours, 4), net.concat(net.split(net.asinh(theirs), [3])[::-1])
    model = ci8.compile(net.module(*outputs), device=device)
    assert (model.report.convs_offloaded, model.report.regions) == (3, 1)
    assert [node.op for node in model.report.declined] == ["asinh", "split", "split", "concat"]
    for actual, output in zip(model(*net.arrays), outputs, strict=True):
        assert_meets_contract(actual, output.value, roundings=0)


def test_deep_graph_needs_no_recursion():
    net = Net()
    y = net.dequantize(net.input(net.bytes((1, 4, 2, 2))), 1.0)
    rotation = np.roll(np.eye(4, dtype=np.int8), 1, 0).reshape(4, 4, 1, 1)
    for _ in range(531):
        y = net.round_trip(net.conv(y, net.dequantize(net.constant(rotation), 1.0)), 1.0)
    model = ci8.compile(net.module(y), device="cpu")
    assert model.report.convs_offloaded == 531
    np.testing.assert_array_equal(model(*net.arrays), y.value)
