"""Whole regions, against stock TVM for llvm."""

import building
import numpy as np
import pytest
import tvm
from building import assert_one_region, build, module_of, random, run, run_stock, var_for
from tvm import relay

import tvm_cudnn_int8 as ci8

NHWC = {"data_layout": "NHWC", "kernel_layout": "HWIO", "out_dtype": "int32"}
X = random((2, 6, 6, 16), "int8")


def conv(x, channels=16, size=3, seed=0):
    weights = relay.const(random((size, size, channels, 16), "int8", seed))
    return relay.nn.conv2d(x, weights, padding=size // 2, **NHWC)


def shifted(sums, bits):
    rounded = relay.right_shift(sums + relay.const(1 << (bits - 1)), relay.const(bits))
    return relay.annotation.stop_fusion(relay.cast(relay.clip(rounded, -127, 127), "int8"))


def assert_like_stock(lib, mod, inputs, device="cpu"):
    np.testing.assert_equal(run(lib, inputs, device), run_stock(mod, inputs))


def test_chains_are_identical_for_each_shift(device):
    x = var_for("x", X)
    results = []
    for bits in (1, 6, 9, 16, 24):
        # Small weights at a small shift give ties, and the largest shift gives sums beyond 2^24.
        weights = random((1, 1, 16, 16), "int8", bits) >> max(9 - bits, 0)
        bias = random((16,), "int32", bits) >> (26 - bits)
        sums = relay.nn.conv2d(x, relay.const(weights), **NHWC) + relay.const(bias)
        results.append(shifted(sums, bits))
    mod = module_of(*results)
    lib = build(mod, device)
    assert_one_region(lib)
    assert_like_stock(lib, mod, {"x": X}, device)


def test_round_sends_ties_away_from_zero(device):
    image = np.arange(-8, 8, dtype="float32").reshape(1, 1, 1, 16) + 0.5
    entry = relay.cast(relay.clip(relay.round(var_for("x", image)), -127, 127), "int8")
    y = relay.nn.conv2d(entry, relay.const(np.eye(16, dtype="int8")[None, None]), **NHWC)
    lib = build(module_of(y), device)
    assert_one_region(lib)
    assert run(lib, {"x": image}, device).ravel().tolist() == [*range(-8, 0), *range(1, 9)]


def test_an_op_that_we_lack_splits_the_region(device):
    first = shifted(conv(var_for("x", X)), 10)
    second = conv(relay.cumsum(first, 1, exclusive=True), seed=1) + relay.cast(first, "int32")
    mod = module_of(second, first)
    lib = build(mod, device)
    assert list(map(building.is_region, building.kernels_of(lib))) == [True, False, True]
    report = ci8.relay.report(lib)
    assert (report.convs_total, report.convs_offloaded, report.regions) == (2, 2, 2)
    assert [(n.op, n.reason) for n in report.declined] == [("cumsum", "the engine has no such op")]
    assert_like_stock(lib, mod, {"x": X}, device)


def test_the_strategy_serves_a_convolution_inside_a_let():
    inner = relay.var("inner", shape=X.shape, dtype="int8")
    mod = module_of(relay.Let(inner, var_for("x", X), shifted(conv(inner), 10)))
    lib = build(mod)
    assert building.strategy_calls(lib, "conv2d") == ci8.relay.report(lib).convs_offloaded == 1
    assert_like_stock(lib, mod, {"x": X})


def test_one_tensor_as_both_data_and_weights():
    rows = random((4, 16), "int8")
    x = var_for("x", rows)
    lib = build(module_of(relay.nn.dense(x, x, out_dtype="int32")))
    assert_one_region(lib)
    np.testing.assert_array_equal(run(lib, {"x": rows}), rows.astype(int) @ rows.T)


def test_a_chain_deeper_than_pythons_stack():
    y = conv(var_for("x", X))
    for _ in range(1200):
        y = relay.annotation.stop_fusion(y)
    assert_one_region(build(module_of(y)))


_channels = relay.const(random((16,), "float32"))
FLOAT_OPS = {
    "bias_add": lambda y: relay.nn.bias_add(y, _channels, axis=-1),
    "arithmetic": lambda y: (_channels - y) * y / relay.const(3.0),
    "bounds": lambda y: relay.minimum(relay.const(1.0), relay.maximum(y, relay.const(-0.5))),
    "activations": lambda y: relay.tanh(relay.nn.leaky_relu(y, 0.1)) + relay.sigmoid(y),
    "batch_norm": lambda y: relay.nn.batch_norm(y, *[_channels] * 3, relay.abs(_channels), 3)[0],
    "max_pool": lambda y: relay.nn.max_pool2d(y, 3, 2, padding=1, layout="NHWC", ceil_mode=True),
    "avg_pool": lambda y: relay.nn.avg_pool2d(y, (3, 2), padding=(1, 0), layout="NHWC"),
    "global_pool": lambda y: relay.nn.batch_flatten(relay.nn.global_avg_pool2d(y, "NHWC")),
    "mean": lambda y: relay.mean(y, axis=[0, -1], exclude=True),
    "matmul": lambda y: relay.nn.matmul(relay.mean(y, [1, 2]), relay.const(random((16, 3), "f4"))),
    "layout": lambda y: relay.nn.softmax(relay.layout_transform(y, "NHWC", "NCHW"), 1),
    "transpose": lambda y: relay.reshape(relay.transpose(y, (0, -1, 1, 2)), (0, -1)),
    "pad": lambda y: relay.nn.pad(y, ((0, 0), (1, 2), (0, 1), (0, 0)), 1.5),
    "reflect": lambda y: relay.nn.pad(y, ((0, 0), (1, 2), (2, 1), (0, 0)), pad_mode="reflect"),
    "split": lambda y: relay.concatenate([*relay.split(y, [3, 8], -1)][::-1], 3),
    "slice": lambda y: relay.strided_slice(y, [-5, 2], [99, 9], [2, 1], axes=[1, 3]),
    "slice sizes": lambda y: relay.strided_slice(y, [0, 1], [-1, 3], slice_mode="size"),
    "nearest": lambda y: relay.nn.upsampling(y, 2, 2, "NHWC"),
    "bilinear": lambda y: relay.nn.upsampling(y, 2, 3, "NHWC", "bilinear", align_corners=True),
    "resize": lambda y: relay.image.resize2d(y, (9, 4), layout="NHWC", method="nearest_neighbor"),
}


@pytest.mark.parametrize("op", FLOAT_OPS)
def test_float_ops_join_the_region(op):
    real = relay.cast(conv(var_for("x", X), size=1), "float32") * relay.const(2.0**-14)
    mod = module_of(FLOAT_OPS[op](real))
    lib = build(mod)
    assert_one_region(lib)
    np.testing.assert_allclose(run(lib, {"x": X}), run_stock(mod, {"x": X}), rtol=1e-5, atol=1e-5)


def test_partitioning_by_hand_serves_any_target():
    weights = random((3, 3, 16, 16), "int8")
    mod = module_of(shifted(relay.nn.conv2d(var_for("x", X), var_for("w", weights), **NHWC), 10))
    before = str(mod)
    with ci8.options(executor="reference"):
        partitioned = ci8.relay.partition_for_cudnn_int8(mod, {"w": weights})
    assert str(mod) == before
    tvm.ir.assert_structural_equal(ci8.relay.partition_for_cudnn_int8(partitioned), partitioned)
    lib = building.build_for("llvm", tvm.ir.load_json(tvm.ir.save_json(partitioned)))
    assert [building.is_region(kernel) for kernel in building.kernels_of(lib)] == [True]
    np.testing.assert_array_equal(run(lib, {"x": X}), run_stock(mod, {"x": X, "w": weights}))
    assert ci8.relay.report(build(partitioned)).convs_offloaded == 1


def test_the_environment_can_switch_fusion_off(monkeypatch):
    monkeypatch.setenv("TVM_CUDNN_INT8_FUSION", "0")
    lib = building.build_for(building.TARGET, module_of(conv(var_for("x", X))))
    assert building.strategy_calls(lib, "conv2d") == 1


def test_a_cuda_target_never_runs_on_the_cpu_unasked(gpu_is_present):
    if gpu_is_present:
        pytest.skip("it would run on the GPU")
    lib = building.build_for(building.TARGET, module_of(conv(var_for("x", X))))
    with pytest.raises(Exception, match=r"driver|GPU"):
        run(lib, {"x": X})


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", [True, False])
def test_host_tensors_are_staged_to_the_gpu(fusion):
    mod = module_of(shifted(conv(var_for("x", X)), 10))
    with ci8.options(executor="cuda", fusion=fusion, tactics=["cudnn"]):
        lib = building.build_for("llvm -libs=cudnn", mod)
    assert_like_stock(lib, mod, {"x": X})
    assert "cudnn" in building.tactics_of(lib)
