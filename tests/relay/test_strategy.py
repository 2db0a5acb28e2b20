"""The op strategy, with fusion off."""

import building
import convolving
import numpy as np
import pytest
import tvm
from building import TARGET, build, build_for, module_of, random, run, strategy_calls, var_for
from convolving import arranged, assert_sums
from tvm import relay, te
from tvm.relay.backend.te_compiler import select_implementation

import tvm_cudnn_int8 as ci8

TYPES = {
    ("int8", "int32"): "int8_to_int32",
    ("int8", "int8"): "int8_to_int8",
    ("float16", "float16"): "float16",
    ("float16", "float32"): "float16_to_float32",
    ("float32", "float32"): "float32",
}
HAS_CUDNN = tvm.get_global_func("tvm.contrib.cudnn.exists", True) is not None
LAYOUTS = [("NCHW", "OIHW"), ("NHWC", "HWIO"), ("NHWC", "OHWI")]
each_type = pytest.mark.parametrize("types", TYPES, ids=TYPES.values())
each_layout = pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)


def selected(call, target=TARGET):
    call = module_of(call)["main"].body
    inputs = [te.placeholder(a.checked_type.shape, a.checked_type.dtype) for a in call.args]
    with target:
        return select_implementation(call.op, call.attrs, inputs, call.checked_type, target)[0].name


class Conv:
    """Its shapes are given as NCHW and OIHW."""

    def __init__(self, types, layouts, x=(2, 5, 9, 7), w=(6, 5, 3, 2), seed=0, **settings):
        self.layout, self.settings = layouts[0], settings
        self.x, self.w = random(x, types[0], seed), random(w, types[0], seed + 100)
        self.inputs = {
            "x": arranged(self.x, layouts[0], "NCHW"),
            "w": arranged(self.w, layouts[1], "OIHW"),
        }
        self.call = relay.nn.conv2d(
            *(var_for(*item) for item in self.inputs.items()),
            data_layout=layouts[0],
            kernel_layout=layouts[1],
            out_dtype=types[1],
            **settings,
        )

    def check(self, lib, device, given=("x", "w")):
        actual = run(lib, {name: self.inputs[name] for name in given}, device)
        exact = convolving.conv2d(self.x, self.w, **self.settings)
        magnitudes = convolving.conv2d(abs(self.x), abs(self.w), **self.settings)
        assert_sums(arranged(actual, "NCHW", self.layout), exact, magnitudes, self.w[0].size)

    def build(self, device="cpu", constant=False):
        params = {"w": self.inputs["w"]} if constant else None
        lib = build(module_of(self.call), device, fusion=False, params=params)
        assert len(building.kernels_of(lib)) == strategy_calls(lib, "conv2d") == 1
        return lib


@each_type
@each_layout
def test_each_type_has_its_implementation(types, layouts):
    assert selected(Conv(types, layouts).call) == f"conv2d_{TYPES[types]}.cudnn"


@each_type
@each_layout
def test_values(types, layouts, device):
    conv = Conv(types, layouts, strides=(2, 1), padding=(0, 1, 2, 0), dilation=(1, 2))
    conv.check(conv.build(device), device)


@pytest.mark.gpu
@each_type
def test_cudnn_itself_runs_each_type(types):
    conv = Conv(types, LAYOUTS[1], (2, 32, 9, 7), (32, 32, 3, 3), padding=(1,) * 4)
    with ci8.options(tactics=["cudnn"]):
        lib = conv.build("cuda")
    conv.check(lib, "cuda")
    assert "cudnn" in building.tactics_of(lib)


@each_type
@each_layout
def test_what_cudnn_is_asked_for(types, layouts):
    conv = Conv(types, layouts, strides=(2, 1), padding=(0, 1, 2, 0), dilation=(1, 2))
    (graph,) = (layer["cudnn"] for layer in building.layers_of(conv.build(), 2) if layer["cudnn"])
    tensors = {t["role"]: (t["dtype"], t["dimensions"], t["strides"]) for t in graph["tensors"]}
    assert tensors["input"] == (types[0], [2, 16, 9, 7], [1008, 1, 112, 16])
    assert tensors["weights"] == (types[0], [16, 16, 3, 2], [96, 1, 32, 16])
    # Sums that wrap to int8 leave cuDNN whole, since it would saturate them.
    result = "int32" if types[0] == "int8" else types[1]
    assert tensors["output"] == (result, [2, 16, 5, 6], [480, 1, 96, 16])
    assert (graph["padding"], graph["stride"], graph["dilation"]) == ([0, 1, 2, 0], [2, 1], [1, 2])
    assert graph["ops"][0]["compute"] == ("int32" if types[0] == "int8" else "float32")


GEOMETRIES = {
    "one channel": {"x": (1, 1, 6, 6), "w": (1, 1, 3, 3)},
    "many filters": {"x": (1, 17, 3, 3), "w": (1000, 17, 1, 1)},
    "small groups": {"x": (1, 4, 3, 3), "w": (4, 2, 1, 1), "groups": 2},
    "groups": {"x": (3, 12, 8, 8), "w": (24, 3, 3, 3), "groups": 4, "padding": (0, 0, 1, 1)},
    "depthwise": {"x": (1, 8, 9, 9), "w": (8, 1, 3, 3), "groups": 8, "dilation": (2, 2)},
    "stock would pad it": {"x": (7, 15, 4, 4), "w": (30, 15, 1, 1)},
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@each_layout
def test_any_geometry_with_constant_weights(geometry, layouts, device):
    conv = Conv(("int8", "int32"), layouts, **GEOMETRIES[geometry])
    conv.check(conv.build(device, constant=True), device, given=["x"])


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("layouts", [("NCHW", "OIHW"), ("NHWC", "HWOI")], ids="-".join)
def test_depthwise_weights_with_a_multiplier_axis(layouts, fusion):
    x, w = random((1, 4, 6, 6), "int8"), random((4, 3, 3, 3), "int8")
    inputs = {"x": arranged(x, layouts[0], "NCHW")}
    weights = relay.const(arranged(w, layouts[1], "OIHW"))
    settings = {"data_layout": layouts[0], "kernel_layout": layouts[1], "out_dtype": "int32"}
    y = relay.nn.conv2d(
        var_for("x", inputs["x"]), weights, groups=4, channels=12, kernel_size=3, **settings
    )
    lib = build(module_of(y), fusion=fusion)
    assert (
        building.is_region(*building.kernels_of(lib)) if fusion else strategy_calls(lib, "conv2d")
    )
    exact = convolving.conv2d(x, w.reshape(12, 1, 3, 3), groups=4)
    np.testing.assert_array_equal(arranged(run(lib, inputs), "NCHW", layouts[0]), exact)


@pytest.mark.parametrize("fusion", [False, True])
def test_weights_may_change_between_runs(fusion, device):
    first, second = (Conv(("int8", "int32"), LAYOUTS[1], seed=seed) for seed in (1, 2))
    lib = build(module_of(first.call), device, fusion)
    assert ci8.relay.report(lib).convs_offloaded == 1
    first.check(lib, device)
    second.check(lib, device)


def test_an_int32_output_is_not_typed_like_the_input(device):
    conv = Conv(("int8", "int32"), LAYOUTS[0], (1, 64, 56, 56), (64, 64, 3, 3), padding=(1,) * 4)
    inputs = {name: np.full_like(array, 127) for name, array in conv.inputs.items()}
    y = run(conv.build(device), inputs, device)
    assert (y[0, 0, 1, 1], y[0, 0, 0, 0]) == (9_290_304, 4_129_024)


@pytest.mark.parametrize("result", ["float16", "float32"])
def test_long_float16_sums_stay_within_float32s_bound(result, device):
    shapes = (1, 512, 7, 7), (512, 512, 3, 3)
    convs = [Conv(("float16", result), LAYOUTS[0], *shapes, s, padding=(1,) * 4) for s in range(3)]
    lib = convs[0].build(device)
    for conv in convs:
        conv.check(lib, device)


@each_type
def test_dense(types, device):
    x, w = random((3, 37), types[0]), random((10, 37), types[0])
    y = relay.nn.dense(var_for("x", x), var_for("w", w), out_dtype=types[1])
    assert selected(y) == f"dense_{TYPES[types]}.cudnn"
    lib = build(module_of(y), device, fusion=False)
    assert len(building.kernels_of(lib)) == strategy_calls(lib, "dense") == 1
    exact, magnitudes = (a.astype(float) @ b.astype(float).T for a, b in [(x, w), (abs(x), abs(w))])
    assert_sums(run(lib, {"x": x, "w": w}, device), exact, magnitudes, 37)


@each_type
@pytest.mark.parametrize(
    ("layouts", "groups"), [(("NCHW", "IOHW"), 1), (("NHWC", "HWOI"), 1), (("NHWC", "IHWO"), 2)]
)
def test_transposed_convolution(types, layouts, groups, device):
    x, w = random((2, 6, 4, 5), types[0]), random((6, 5, 3, 4), types[0])
    settings = {
        "strides": (2, 3),
        "padding": (1, 0, 0, 2),
        "output_padding": (1, 0),
        "groups": groups,
    }
    inputs = {"x": arranged(x, layouts[0], "NCHW"), "w": arranged(w, layouts[1], "IOHW")}
    y = relay.nn.conv2d_transpose(
        *(var_for(*item) for item in inputs.items()),
        channels=5 * groups,
        kernel_size=(3, 4),
        data_layout=layouts[0],
        kernel_layout=layouts[1],
        out_dtype=types[1],
        **settings,
    )
    assert selected(y) == f"conv2d_transpose_{TYPES[types]}.cudnn"
    lib = build(module_of(y), device, fusion=False)
    assert len(building.kernels_of(lib)) == strategy_calls(lib, "conv2d_transpose") == 1
    exact = convolving.conv2d_transpose(x, w, **settings)
    magnitudes = convolving.conv2d_transpose(abs(x), abs(w), **settings)
    assert_sums(arranged(run(lib, inputs, device), "NCHW", layouts[0]), exact, magnitudes, 72)


@pytest.mark.parametrize(("shape", "axis"), [((2, 1000), -1), ((2, 5, 3, 4), 1), ((2, 3, 4, 5), 3)])
def test_softmax(shape, axis, device):
    x = random(shape, "float32") * 5
    y = relay.nn.softmax(var_for("x", x), axis)
    assert selected(y) == "softmax_float32.cudnn"
    lib = build(module_of(y), device, fusion=False)
    assert strategy_calls(lib, "softmax") == 1
    powers = np.exp(x.astype(float))
    expected = powers / powers.sum(axis, keepdims=True)
    np.testing.assert_allclose(run(lib, {"x": x}, device), expected, rtol=1e-5)


def test_ops_that_tvm_fuses_behind_ours(device):
    conv = Conv(("int8", "int32"), LAYOUTS[1])
    y = relay.cast(relay.clip(relay.right_shift(conv.call, relay.const(9)), -127, 127), "int8")
    lib = build(module_of(y), device, fusion=False)
    assert len(building.kernels_of(lib)) == strategy_calls(lib, "conv2d") == 1
    expected = building.run_stock(module_of(y), conv.inputs)
    np.testing.assert_array_equal(run(lib, conv.inputs, device), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDNN, reason="TVM was built without cuDNN")
def test_floats_that_we_do_not_take_go_to_tvms_own_cudnn_code():
    conv = Conv(("float64", "float64"), LAYOUTS[0])
    lib = build(module_of(conv.call), "cuda")
    assert selected(conv.call) == "conv2d_cudnn.cuda"
    conv.check(lib, "cuda")


@pytest.mark.skipif(HAS_CUDNN, reason="TVM has cuDNN")
def test_what_we_do_not_take_goes_to_the_stock_strategy():
    doubles = ("float64", "float64")
    assert selected(Conv(doubles, LAYOUTS[0]).call) == "conv2d_nchw.cuda"
    assert selected(Conv(doubles, LAYOUTS[1]).call) == "conv2d_nhwc.gpu"
    x = relay.var("x", shape=(2, 8), dtype="float64")
    assert selected(relay.nn.softmax(x)) == "softmax.cuda"
    assert selected(relay.nn.log_softmax(x)) == "log_softmax.cuda"
    assert selected(relay.nn.dense(x, x)) == "dense_small_batch.gpu"


def test_a_declined_int8_convolution_warns_and_still_runs():
    x, w = random((4, 4, 2, 3), "int8"), random((1, 1, 2, 5), "int8")
    y = relay.nn.conv2d(
        var_for("x", x), relay.const(w), data_layout="HWCN", kernel_layout="HWIO", out_dtype="int32"
    )
    with pytest.warns(ci8.DeclinedWarning, match="layout is HWCN"):
        lib = build(module_of(y))
    report = ci8.relay.report(lib)
    assert (report.convs_total, report.convs_offloaded) == (1, 0)
    exact = np.einsum("hwcn,co->hwon", x, w[0, 0], dtype=np.int32)
    np.testing.assert_array_equal(run(lib, {"x": x}), exact)


def test_targets_without_cudnn_are_untouched():
    call = Conv(("int8", "int32"), LAYOUTS[1]).call
    assert selected(call, tvm.target.Target("cuda -arch=sm_80")) == "conv2d_nhwc.gpu"
    assert selected(call, tvm.target.Target("cuda -arch=sm_80 -libs=cublas")) == "conv2d_nhwc.gpu"
    lib = build_for("llvm", module_of(call))
    assert strategy_calls(lib, "conv2d") == 0
    with pytest.raises(ValueError, match="not built for a target with -libs=cudnn"):
        ci8.relay.report(lib)


@pytest.mark.parametrize(("target", "pads"), [("cuda -arch=sm_80", True), (TARGET, False)])
def test_only_stock_cuda_pads_for_its_tensor_cores(target, pads):
    conv = Conv(("int8", "int32"), LAYOUTS[1], **GEOMETRIES["stock would pad it"])
    with tvm.target.Target(target):
        assert ("nn.pad" in str(relay.transform.Legalize()(module_of(conv.call)))) == pads


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize(
    ("model", "arch"),
    [("t4", 75), ("rtx-2080-ti", 75), ("rtx-3080", 86), ("a100", 80), ("h100", 90)],
)
def test_builds_for_each_card(model, arch, fusion):
    conv = Conv(("int8", "int8"), LAYOUTS[1], (16, 16, 3, 3), (32, 16, 3, 3))
    # Sizes that stock TVM would send to its tensor-core schedules.
    rows = relay.var("rows", shape=(16, 32), dtype="int8")
    dense = relay.nn.dense(rows, relay.const(random((32, 32), "int8")), out_dtype="int32")
    for flags in ("", f"-arch=sm_{arch}"):
        target = tvm.target.Target(f"cuda -model={model} {flags} -libs=cudnn", host="llvm")
        with ci8.options(executor="cuda", fusion=fusion):
            lib = build_for(target, module_of(conv.call, dense), {"w": conv.inputs["w"]})
        if fusion:
            building.assert_one_region(lib)
        else:
            assert strategy_calls(lib, "conv2d") == strategy_calls(lib, "dense") == 1


@pytest.mark.parametrize("fusion", [False, True])
def test_any_batch_on_the_virtual_machine(fusion, device):
    w = random((6, 5, 3, 3), "int8")
    x = relay.var("x", shape=(relay.Any(), 5, 6, 6), dtype="int8")
    mod = module_of(relay.nn.conv2d(x, relay.const(w), out_dtype="int32"))
    with ci8.options(executor=building.executor_for(device), fusion=fusion):
        executable = relay.vm.compile(mod, building.target_for(device))
    assert ci8.relay.report(executable).convs_offloaded == 1
    machine = tvm.runtime.vm.VirtualMachine(executable, building.tensors_on(device))
    for batch in (1, 3):
        images = random((batch, 5, 6, 6), "int8")
        np.testing.assert_array_equal(machine.run(images).numpy(), convolving.conv2d(images, w))


def test_the_interpreter_finds_our_function():
    conv = Conv(("int8", "int32"), LAYOUTS[0])
    with ci8.options(executor="reference"):
        interpreter = relay.create_executor(
            "debug", module_of(conv.call), target="llvm -libs=cudnn"
        )
        y = interpreter.evaluate()(**conv.inputs)
    np.testing.assert_array_equal(y.numpy(), convolving.conv2d(conv.x, conv.w))
