"""What TVM cannot compile for CUDA runs on the host, with a warning and the right result."""

import ctypes
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx.parser
import pytest
import tvm
import tvm_ffi
from onnx.numpy_helper import from_array
from tvm import relax, te

import tvm_cudnn_int8 as ci8
from support.models import images, run_onnxruntime
from tvm_cudnn_int8._runtime import ffi
from tvm_cudnn_int8.importers import import_model
from tvm_cudnn_int8.relax import cuda_build

ENDINGS = {
    # The engine takes only constant limits.
    "suppression": """top = ReduceMax<keepdims=0>(scores)  least = Mul(top, low)
        kept = NonMaxSuppression(boxes, scores, most, iou, least)
        which = Gather<axis=1>(kept, two)  y = Gather<axis=1>(boxes, which)""",
    # It also takes no list whose length follows the batch.
    "nonzero": """all = Flatten<axis=0>(scores)  high = Greater(all, low)  at = NonZero(high)
        pairs = Transpose(at)  y = GatherND(all, pairs)""",
    "unique": "y = Unique(scores)",
}


def detector(ending):
    """Its convolutions are exact, so that every executor picks the same boxes."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 17]>
    g (float[n,3,8,8] x) => (float[] y)
    <int64[3] b_shape = {{0,4,64}}, int64[3] s_shape = {{0,2,64}}, int64[1] most = {{5}},
     float[1] iou = {{0.5}}, float[1] low = {{0.25}}, int64 two = {{2}}, float step = {{0.015625}},
     int8 zero = {{0}}> {{
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        wb = DequantizeLinear(box_weights, step, zero)  b = Conv(d, wb)
        ws = DequantizeLinear(score_weights, step, zero)  s = Conv(d, ws)
        rows = Reshape(b, b_shape)  boxes = Transpose<perm=[0,2,1]>(rows)
        flat = Reshape(s, s_shape)  scores = Mod<fmod=1>(flat, iou)
        {ENDINGS[ending]}
    }}""")
    random = np.random.default_rng(0)
    for name, count in {"box_weights": 4, "score_weights": 2}.items():
        weights = random.integers(-99, 99, (count, 3, 1, 1), np.int8)
        model.graph.initializer.append(from_array(weights, name))
    return model


def cuda_source(model):
    modules = ffi.modules_in(model._module)
    return "".join(one.inspect_source("cuda") for one in modules if one.kind == "cuda")


def cudnn_target():
    arch = {} if tvm.cuda(0).exist else {"arch": "sm_80"}
    return tvm.target.Target({"kind": "cuda", "libs": ["cudnn"], **arch})


def capitals_of_successors():
    """TVM generates CUDA for the middle op, and only NVRTC finds that it has no `toupper`."""

    codes = te.placeholder((3,), "int32")
    upper = te.compute((3,), lambda i: tvm.tirx.call_pure_extern("int32", "toupper", codes[i]))
    never_fused = {"op_pattern": 8, "global_symbol": "capitals"}
    x, builder = relax.Var("x", relax.TensorType((3,), "int32")), relax.BlockBuilder()
    capitals = builder.add_func(
        te.create_prim_func([codes, upper]).with_attr(never_fused), "capitals"
    )
    with builder.function("main", [x]):
        successors = builder.emit(relax.op.add(x, relax.const(1)))
        builder.emit_func_output(relax.op.negative(relax.call_tir(capitals, [successors], x.ty)))
    return builder.get()


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_op_without_a_kernel_goes_to_the_host(ending, tmp_path):
    with pytest.warns(UserWarning, match=f"no CUDA kernel for \\w*{ending}\\. "):
        model = ci8.compile(detector(ending))
    assert model.report.convs_offloaded == model.report.convs_total > 0
    assert "fmod_kernel" in cuda_source(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.save(tmp_path / "model.so")


def test_op_that_tvm_leaves_unscheduled_never_reads_the_gpus_memory_from_the_host():
    x, regions = (relax.Var("x", relax.TensorType(s, "float32")) for s in ((1, 2, 8, 8), (1, 5)))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, regions]):
        builder.emit_func_output(relax.op.vision.roi_align(x, regions, (2, 3), 1.0))
    model = builder.get()
    with pytest.warns(UserWarning, match="no CUDA kernel for .*roi_align"):
        compiled = ci8.compile(model)
    assert "vm.builtin.to_device" in compiled._module["as_text"]()


def test_failure_that_only_nvrtc_sees():
    with pytest.warns(UserWarning, match=r"no CUDA kernel for capitals\. "):
        model = ci8.compile(capitals_of_successors())
    assert "negative" in cuda_source(model) and "toupper" not in cuda_source(model)


def test_model_that_tvm_can_compile_is_built_once_and_in_silence():
    x, builder = relax.Var("x", relax.TensorType((3,), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.sin(x))
    spy = mock.patch.object(tvm.tirx, "build", wraps=tvm.tirx.build)
    with warnings.catch_warnings(), spy as build:
        warnings.simplefilter("error")
        executable = tvm.compile(builder.get(), cudnn_target())
    assert build.call_count == 1 and "to_device" not in executable.as_text()


@pytest.mark.parametrize("ending", ENDINGS)
def test_values_with_every_op_on_the_host(ending, tmp_path, monkeypatch):
    """A library with no CUDA kernel left also runs without a GPU, through the same copies."""

    def refuse(root, _arch):
        if any(module.kind == "cuda" for module in ffi.modules_in(root)):
            raise ValueError("no kernel compiles")

    monkeypatch.setattr(cuda_build, "compile_kernels", refuse)
    with pytest.warns(UserWarning, match="fmod"):
        executable = tvm.compile(import_model(detector(ending), None), cudnn_target())
    executable.export_library(str(tmp_path / "model.so"))
    model = pickle.loads(pickle.dumps(ci8.load(tmp_path / "model.so", device="cpu")))
    for x in images(1, 8), images(3, 8), np.zeros((2, 3, 8, 8), np.float32):
        np.testing.assert_array_equal(model(x), run_onnxruntime(detector(ending), x), strict=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:TVM has no CUDA kernel")
class TestOnGpu:
    def test_host_op_between_two_kernels(self):
        main = relax.VirtualMachine(
            tvm.compile(capitals_of_successors(), cudnn_target()), tvm.cuda(0)
        )["main"]
        result = main(tvm.runtime.tensor(np.array(list(b"hal"), np.int32), tvm.cuda(0)))
        assert result.device == tvm.cuda(0) and bytes((-result.numpy()).tolist()) == b"IBM"

    @pytest.mark.parametrize("ending", ENDINGS)
    def test_compiled_and_pickled(self, ending):
        compiled = ci8.compile(detector(ending))
        for model in compiled, pickle.loads(pickle.dumps(compiled)):
            for x in images(1, 8), images(3, 8), np.zeros((1, 3, 8, 8), np.float32):
                expected = run_onnxruntime(detector(ending), x)
                np.testing.assert_array_equal(model(x), expected, strict=True)

    @pytest.mark.parametrize("ending", ENDINGS)
    def test_threads_on_streams_that_do_not_block(self, ending):
        model, gpu = ci8.compile(detector(ending)), tvm.cuda(0)
        driver = ctypes.CDLL("libcuda.so.1")
        model(images(4, 8))

        def work(seed):
            batches = [images(4, 8, 100 * seed + index) for index in range(20)]
            tensors = [tvm.runtime.tensor(x, gpu) for x in batches]
            stream, non_blocking = ctypes.c_void_p(), 1
            assert driver.cuStreamCreate(ctypes.byref(stream), non_blocking) == 0
            with tvm_ffi.use_raw_stream(gpu, stream.value):
                results = [model(x) for x in tensors]
            gpu.sync(stream.value)
            for x, result in zip(batches, results, strict=True):
                np.testing.assert_array_equal(result.numpy(), run_onnxruntime(detector(ending), x))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
