"""A node that we cannot convert runs in onnxruntime, among ops that we do."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm
from onnx.numpy_helper import from_array

import tvm_cudnn_int8 as ci8
from support.texts import (
    assert_gives,
    assert_matches_onnxruntime,
    by_onnxruntime,
    parse,
    random_inputs,
)
from tvm_cudnn_int8._runtime import ffi
from tvm_cudnn_int8.importers import import_model
from tvm_cudnn_int8.relax import cuda_build

pytestmark = pytest.mark.filterwarnings("ignore:.*onnxruntime runs")

MATRIX = "float[n,6] x"
COUNT = "int64 three = {3}"


def body(carried, results, nodes):
    inputs, outputs = f"int64 i, bool c, {carried}", f"bool go_on, {results}"
    return f"body = turn ({inputs}) => ({outputs}) {{ go_on = Identity(c) {nodes} }}"


ADDS = body("float[] s", "float[] t, float[] u", "t = Add(s, a) u = Abs(t)")
GROWS = body("float[] s", "float[] t", "t = Concat<axis=0>(s, x)")
APPENDS = body(
    "seq(float[]) s, float[] v",
    "seq(float[]) t, float[] w",
    "w = Add(v, x) t = SequenceInsert(s, w)",
)
COUNTS = body("float[] s", "float[] t, int64 u", "t = Sub(a, s) u = Mul(i, i)")
# The ops that the warning names, and the arguments of `parse`.
MODELS = {
    "a loop that reads what is around it": (
        *("Loop", 17, MATRIX),
        f"""a = Neg(x)
        r, g = Loop(three, , x) <{ADDS}>
        b = Mul(r, x)  y = Add(g, b)""",
        COUNT,
    ),
    "a loop whose result grows, of which only the size is read": (
        *("Loop", 17, f"{MATRIX}, int64 count"),
        f"""r = Loop(count, , x) <{GROWS}>
        size = Shape(r)  y = ConstantOfShape(size)""",
    ),
    "a list that a loop fills": (
        *("ConcatFromSequence, Loop, Relu", 17, MATRIX),
        f"""e = SequenceEmpty()
        l, r = Loop(three, , e, x) <{APPENDS}>
        a = ConcatFromSequence<axis=0>(l)  y = Relu(a)""",
        COUNT,
    ),
    "a branch that would fail if it were taken": (
        *("If", 17, "float[2,3] x, int64[2] shape"),
        """top = ReduceMax<keepdims=0>(x)  c = Less(top, top)
        y = If(c) <
            then_branch = a () => (float[] p) { m = Reshape(x, shape) p = Det(m) },
            else_branch = b () => (float[] q) { q = Neg(top) }>""",
    ),
    "a scalar result": ("Det", 17, "float[3,3] x", "a = Neg(x) b = Det(a) y = Mul(x, b)"),
    "a spectrum": ("DFT", 17, "float[n,8,1] x", "a = DFT<onesided=1>(x) y = Mul(a, a)"),
    "axes at run time": (
        *("Abs, ReduceSum", 17, f"{MATRIX}, bool[1] t"),
        "axes = Cast<to=7>(t) a = ReduceSum(x, axes) y = Abs(a)",
    ),
    "a result that broadcasts along an axis which only the call tells": (
        *("ReduceSum, Reshape, Sub", 17, f"{MATRIX}, bool[1] t"),
        "axes = Cast<to=7>(t) a = ReduceSum(x, axes) b = Sub(x, a) c = Reshape(b, s) y = Abs(c)",
        "int64[2] s = {-1, 2}",
    ),
    "an op of onnxruntime's own": (
        *("Inverse", 17, "float[n,3,3] x", "a = com.microsoft.Inverse(x) y = Add(a, x)"),
    ),
    "a node that TVM fails on after the import": (
        *("ScatterND", 18, "float[2] x"),
        """a = Neg(x) b = Greater(a, x) c = ScatterND<reduction="add">(b, i, b) y = Not(c)""",
        "int64[2,1] i = {1, 0}",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_gives_what_the_whole_model_does_in_onnxruntime(name, capfd):
    ops, *text = MODELS[name]
    with pytest.warns(UserWarning, match=f"^onnxruntime runs {ops}, so .* only in Python") as said:
        assert_matches_onnxruntime(parse(*text))
    assert len(said) == 1 and capfd.readouterr() == ("", "")


def test_a_failure_at_run_time_names_the_op():
    model = ci8.compile(
        parse(17, f"{MATRIX}, int64[1] axes", "y = ReduceSum(x, axes)"), device="cpu"
    )
    x = np.ones((2, 6), "f4")
    with pytest.raises(ValueError, match=r"^onnxruntime cannot run ReduceSum: .+\Z"):
        model(x, np.int64([5]))
    np.testing.assert_array_equal(model(x, np.int64([1])), [[6], [6]])


def test_random_numbers_are_drawn_for_each_call():
    model = ci8.compile(
        parse(17, "float[9] x", "a = RandomNormal<shape=[9]>() y = Add(a, x)"), device="cpu"
    )
    x = np.zeros(9, "f4")
    assert not np.array_equal(model(x), model(x))


def looping_network():
    """Its arithmetic is exact. The data decides the loop's count, and the size of a result."""
    model = parse(
        *(17, "float[n,3,8,8] x"),
        f"""q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(weights, step, zero)  a = Conv(d, w)
        top = ReduceMax<keepdims=0>(x)  count = Cast<to=7>(top)
        r, g = Loop(count, , a) <{COUNTS}>
        rq = QuantizeLinear(r, step, zero)  rd = DequantizeLinear(rq, step, zero)
        y = Conv(rd, w)  z = Neg(g)""",
        "float step = {0.015625}, int8 zero = {0}",
        "y, z",
    )
    weights = np.random.default_rng(0).integers(-40, 40, (3, 3, 1, 1), np.int8)
    model.graph.initializer.append(from_array(weights, "weights"))
    return model


def assert_loops_right(model):
    def check(batch, top):
        x = np.random.default_rng(batch).uniform(-1, top, (batch, 3, 8, 8)).astype("f4")
        assert_gives(model, {"x": x}, by_onnxruntime(looping_network(), {"x": x}))

    assert model.report.convs_offloaded == 2 and "Loop (r)" in str(model.report)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, (1, 3, 2), (2.9, 4.9, 0.9)))


def test_loop_between_convolutions(device):
    compiled = ci8.compile(looping_network(), device=device)
    assert_loops_right(compiled)
    assert_loops_right(pickle.loads(pickle.dumps(compiled)))


def test_a_new_process_runs_the_saved_library(tmp_path):
    ci8.compile(parse(17, "float[2,2] x", "y = Det(x)"), device="cpu").save(tmp_path / "det.so")
    script = "import sys, tvm_cudnn_int8 as c; print(c.load(sys.argv[1])([[3.0, 1], [1, 2]]))"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "det.so"])
    assert float(printed) == pytest.approx(5)


def test_cuda_build_gives_one_warning_and_keeps_the_rest_on_the_gpu():
    with pytest.warns(UserWarning, match=r"kernel for Loop\. .* only in Python") as said:
        model = ci8.compile(looping_network())
    assert len(said) == 1 and any(one.kind == "cuda" for one in ffi.modules_in(model._module))


def test_values_through_the_copies_of_the_cuda_build(tmp_path, monkeypatch):
    """With no CUDA kernel left, it runs without a GPU."""

    def refuse(root, _arch):
        if any(module.kind == "cuda" for module in ffi.modules_in(root)):
            raise ValueError("no kernel compiles")

    monkeypatch.setattr(cuda_build, "compile_kernels", refuse)
    target = tvm.target.Target({"kind": "cuda", "libs": ["cudnn"], "arch": "sm_80"})
    executable = tvm.compile(import_model(looping_network(), None), target)
    executable.export_library(str(tmp_path / "model.so"))
    assert_loops_right(ci8.load(tmp_path / "model.so", device="cpu"))


def convolution_and(ending):
    model = parse(17, "float[n,3,4,4] x", f"a = Conv(x, w) {ending}")
    weights = np.random.default_rng(0).normal(size=(4, 3, 1, 1)).astype("f4")
    model.graph.initializer.append(from_array(weights, "w"))
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.filterwarnings("error:compile will refuse")
def test_compile_accepts_what_quantize_does():
    model = convolution_and("y = Det(a)")
    quantized = ci8.quantize(model, random_inputs(model, n=32))
    assert ci8.compile(quantized, device="cpu").report.convs_offloaded == 1


def test_quantize_warns_with_the_line_that_compile_refuses_with():
    model = convolution_and("text = Cast<to=8>(a) y = Cast<to=1>(text)")
    with pytest.warns(UserWarning, match="compile will refuse") as said:
        quantized = ci8.quantize(model, random_inputs(model, n=32))
    with pytest.raises(ValueError, match="string") as refused:
        ci8.compile(quantized, device="cpu")
    assert f"compile will refuse this model: {refused.value}" in [str(w.message) for w in said]


@pytest.mark.parametrize(("op", "reduce"), [("ReduceMax", np.any), ("ReduceMin", np.all)])
def test_bools_are_reduced_over_axes_that_a_call_gives_even_if_empty(op, reduce):
    source = parse(20, "bool[2,n,3] x, int64[1] axes", f"y = {op}(x, axes)")
    with pytest.warns(UserWarning, match="onnxruntime runs"):
        model = ci8.compile(source, device="cpu")
    for count in (0, 2):
        x = np.random.default_rng(0).random((2, count, 3)) < 0.5
        np.testing.assert_array_equal(
            model(x, np.array([1])), reduce(x, 1, keepdims=True), strict=True
        )
