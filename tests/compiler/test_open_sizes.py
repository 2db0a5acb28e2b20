"""One compiled model serves many heights, widths and lengths."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.commands import command_runner
from support.open_size_cases import CASES
from support.open_sizes import (
    HALVING,
    HEADS,
    SAME,
    attention,
    detector,
    image_net,
    segmenter,
    sequence_net,
    with_weights,
)
from support.processes import run_python
from support.running import compile_for, layers_of, ops_of, reference_and_mma
from support.streams import Torch
from support.texts import by_onnxruntime, parse, random_inputs


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_right(compiled, model, sizes):
    feeds = random_inputs(model, **sizes)
    if "mask" in feeds:
        feeds["mask"][:, 0] = 1
    for actual, wanted in zip(
        as_tuple(compiled(**feeds)), by_onnxruntime(model, feeds), strict=True
    ):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, err_msg=str(sizes))


@reference_and_mma
@pytest.mark.parametrize("name", CASES)
def test_one_region_serves_every_size(name, backend):
    model, sizes = CASES[name]
    compiled = compile_for(backend, model)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    for one in sizes if backend == "reference" else sizes[:2]:
        assert_right(compiled, model, one)


@pytest.mark.parametrize(
    "name",
    [
        "detector",
        "segmenter",
        "encoder",
        "same padding",
        "same padding as timm computes it",
        "channel shuffle",
        "tokens and back",
        "patches",
        "transposed",
        "constant padding",
        "group norm",
    ],
)
def test_quantized_network_has_the_layers_and_the_bits_of_one_compiled_for_its_size(name):
    model, sizes = CASES[name]
    quantized = ci8.quantize(model, random_inputs(model, **sizes[0] | {"n": 8}))
    compiled = ci8.compile(quantized, device="cpu")
    for one in sizes[:2]:
        feeds = random_inputs(model, **one)
        shapes = {name: ["n", *array.shape[1:]] for name, array in feeds.items()}
        fixed = ci8.compile(quantized, device="cpu", input_shapes=shapes)
        np.testing.assert_equal(compiled(**feeds), fixed(**feeds))
        if one is sizes[0]:
            assert sorted(ops_of(compiled)) == sorted(ops_of(fixed))


def test_a_detectors_classes_are_joined_in_vectors():
    model = image_net(
        f"""d = Conv<{HALVING}>(c, k8)  rows = Concat<axis=0>(ns, eight, rest)
        near = Reshape(c, rows)  far = Reshape(d, rows)  classes = Concat<axis=2>(near, far)
        boxes = Slice(classes, at0, four, at1)  grown = Exp(boxes)
        y = Concat<axis=1>(grown, classes)""",
        "int64[1] eight = {8}, int64[1] four = {4}",
    )
    compiled = ci8.compile(model, device="cpu")
    for sizes in CASES["segmenter"][1]:
        assert_right(compiled, model, sizes)
    assert "3:table 4:0,1" in layers_of(compiled)[-1]["signature"]


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.DeclinedWarning")
@pytest.mark.parametrize("new", ["length", 1])
def test_a_decoders_cache_may_be_empty(new):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        step (float[n, {new}, 2] x, float[n, past, 2] cache) => (float[n, total, 2] y)
        <float[2, 2] w = {{1, 2, 3, 4}}> {{
            keys = MatMul(x, w)  all = Concat<axis=1>(cache, keys)  y = MatMul(all, w)
        }}"""
    )
    compiled = ci8.compile(model, device="cpu")
    assert compiled.report.regions == 1
    for past in (0, 5):
        assert_right(compiled, model, {"n": 2, "length": 3, "past": past})


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        (
            "detector",
            {"height": 10, "width": 8},
            r"input 'x' cannot have height 10: joined needs \(height \+ 1\) // 2 to equal "
            r"2 \* \(\(height \+ 3\) // 4\)\. The nearest that it can have is 8 or 11$",
        ),
        ("encoder", {"length": 41}, "input 'ids' cannot have length 41: .* at most 40"),
        ("space to depth", {"height": 4, "width": 7}, "cannot have width 7: p needs .* 6 or 8$"),
        ("patches", {"height": 4, "width": 9}, "cannot have height 4: y needs .* at least 1.* 5$"),
        ("skip after padding", {"height": 1, "width": 4}, "height 1: d needs .* at least 1"),
        ("transposed", {"height": 4, "width": 0}, "cannot have width 0: y needs .* at least 0"),
    ],
)
def test_a_size_that_the_network_cannot_take_is_refused_with_its_rule(name, sizes, message):
    model, right = CASES[name]
    compiled = ci8.compile(model, device="cpu")
    with pytest.raises(ValueError, match=message):
        compiled(**random_inputs(model, **sizes))
    assert_right(compiled, model, right[0])


def test_a_sequence_longer_than_its_table_of_positions_is_refused():
    model = sequence_net(
        "at = Range(zero, l, one)  p = Gather(table, at)  x = Add(e, p)  y = MatMul(x, dense)",
        table=(9, 16),
    )
    compiled = ci8.compile(model, device="cpu")
    assert_right(compiled, model, {"length": 9})
    with pytest.raises(ValueError, match="cannot have length 10: p needs length to be at most 9"):
        compiled(**random_inputs(model, length=10))


def test_a_size_beyond_the_engine_is_refused_by_name():
    compiled = ci8.compile(image_net("y = GlobalAveragePool(c)"), device="cpu")
    with pytest.raises(ValueError, match="cannot have height 1 and width 40000: for the engine"):
        compiled(np.zeros((1, 3, 1, 40000), "f4"))


@pytest.mark.parametrize(
    ("body", "declined"),
    [
        # The same elements in rows of another length, after a transpose.
        ("t = Transpose<perm=[0,1,3,2]>(c)  sc = Shape(c)  m = Reshape(t, sc)", set()),
        ("m = Slice(c, rest, lowest, at3, rest)", {"m"}),
        ("m = CumSum(c, three)", {"m"}),
    ],
)
@reference_and_mma
def test_what_needs_a_fixed_size_is_copied_or_left_to_tvm(body, declined, backend):
    lowest = "int64[1] lowest = {-9223372036854775807}"
    model = image_net(f"{body}  y = Conv<{SAME}>(m, k8)", lowest)
    compiled = compile_for(backend, model)
    assert {node.name for node in compiled.report.declined} == declined
    assert compiled.report.convs_offloaded == 2
    for sizes in CASES["segmenter"][1]:
        assert_right(compiled, model, sizes)


@pytest.mark.parametrize("last", [2**31 - 1, 2**63 - 1])
def test_a_slice_to_the_end_gives_tvm_no_bound_to_allocate(last):
    model = image_net(
        """d = Conv<strides=[2,2]>(x, patch)  rows = Concat<axis=0>(at1, eight, rest)
        flat = Reshape(d, rows)  both = Concat<axis=2>(token, flat)
        later = Slice(both, at1, last, at2)  a = Asinh(later)  y = Conv(a, line)""",
        f"int64[1] last = {{{last}}}, int64[1] eight = {{8}}",
        batch=1,
        patch=(8, 3, 2, 2),
        token=(1, 8, 1),
        line=(8, 8, 1),
    )
    assert_right(ci8.compile(model, device="cpu"), model, {"height": 3, "width": 4})


@pytest.mark.parametrize("opset", [10, 11, 12])
def test_an_encoder_of_an_old_opset_is_whole_and_its_attention_fused(opset):
    """Axes are attributes there, and a softmax flattens its input."""
    model = parse(
        opset,
        "float[n,length,16] e",
        f"""s = Shape(e)  n = Gather(s, zero)  l = Gather(s, one)
        ns = Unsqueeze<axes=[0]>(n)  ls = Unsqueeze<axes=[0]>(l)  known = Slice(table, at0, ls)
        x = Add(e, known)  {attention("x", "half")}  y = MatMul(attended, wq)""".replace(
            "Softmax", "Softmax<axis=3>"
        ),
        """int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at2 = {2},
        int64[1] rest = {-1}, float half = {0.5}""",
    )
    with_weights(model, {"table": (40, 16), **HEADS})
    quantized = ci8.quantize(model, random_inputs(model, n=8, length=9))
    for source in quantized, model:
        compiled = ci8.compile(source, device="cpu")
        assert (compiled.report.regions, compiled.report.declined) == (1, ())
        assert "attention" in ops_of(compiled)
    assert_right(compiled, model, {"length": 17})


def fixed_net():
    model = image_net(f"y = Conv<{HALVING}>(c, k8)", batch="1")
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_value = 8
    return model


@pytest.mark.parametrize(
    ("shape", "stated"),
    [
        ([-1, 3, -1, -1], "float32[batch, 3, x_axis2, x_axis3]"),
        ([2, 3, "rows", 5], "float32[2, 3, rows, 5]"),
        (["n", 3, np.int64(-1), "columns"], "float32[n, 3, x_axis2, columns]"),
    ],
)
def test_input_shapes_open_any_axis(shape, stated):
    compiled = ci8.compile(fixed_net(), device="cpu", input_shapes={"x": shape})
    assert (str(compiled._inputs[0]), compiled.report.declined) == (stated, ())
    for height in (3, 10):
        assert_right(
            compiled,
            image_net(f"y = Conv<{HALVING}>(c, k8)"),
            {"n": 2, "height": height, "width": 5},
        )


@pytest.mark.parametrize("size", [0, -2, "2x", 1.5, None])
def test_input_shapes_refuse_what_is_no_size(size):
    with pytest.raises(ValueError, match="-1 or a name leaves one open"):
        ci8.compile(fixed_net(), device="cpu", input_shapes={"x": [1, 3, size, 8]})


def test_inputs_that_name_their_lengths_apart_must_agree():
    model = sequence_net(
        "m = Cast<to=1>(mask)  w = Unsqueeze(m, at2)  x = Mul(e, w)  y = MatMul(x, dense)"
    )
    compiled = ci8.compile(model, device="cpu", input_shapes={"mask": [-1, "other"]})
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    assert_right(compiled, model, {"length": 6})
    with pytest.raises(ValueError, match="'ids' cannot have length 4 while 'mask' has other 5"):
        compiled(np.zeros((1, 4), np.int64), np.zeros((1, 5), np.int64))


def test_the_flag_opens_a_model_and_picks_sizes_of_a_library(capsys, tmp_path, monkeypatch):
    run = command_runner(capsys)
    monkeypatch.chdir(tmp_path)
    onnx.save(fixed_net(), "net.onnx")
    run("compile net.onnx -o net.so --device cpu --input-shape x:-1,3,max_height,-1")
    assert "float32[batch, 3, max_height, x_axis3]" in run("inspect net.so")
    assert "--input-shape" in run("bench net.so", status=1)
    assert json.loads(run("bench net.so --json --input-shape x:2x3x5x4"))[0]["batch"] == 2
    assert "cannot change" in run("bench net.so --input-shape x:2,4,5,4", status=1)


def test_a_saved_library_binds_and_refuses_sizes_without_the_package(tmp_path):
    model = detector()
    ci8.compile(model, device="cpu").save(tmp_path / "net.so")
    feeds = random_inputs(model, height=11, width=8)
    np.savez(tmp_path / "case.npz", x=feeds["x"], y=by_onnxruntime(model, feeds)[0])
    printed = run_python(
        """
        import sys
        sys.modules["tvm_cudnn_int8"] = sys.modules["torch"] = None
        import numpy as np, tvm
        from tvm.runtime.vm import VirtualMachine

        main = VirtualMachine(tvm.runtime.load_module("./net.so"), tvm.cpu())["main"]
        case = np.load("case.npz")
        result = main(tvm.runtime.tensor(case["x"])).numpy()
        np.testing.assert_allclose(result, case["y"], 1e-4, 1e-4)
        try:
            main(tvm.runtime.tensor(np.zeros((1, 3, 10, 8), "f4")))
        except ValueError as error:
            print(error)
        """,
        tmp_path,
    )
    assert "cannot have height 10" in printed


@pytest.mark.parametrize("backend", ["reference", pytest.param("direct", marks=pytest.mark.gpu)])
def test_threads_get_right_results_while_sizes_are_evicted(backend):
    model = image_net("y = Relu(c)")
    compiled = compile_for(backend, model)
    sizes = [{"height": 1 + turn % 20, "width": 3} for turn in range(60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda one: assert_right(compiled, model, one), sizes))


@pytest.mark.gpu
def test_a_captured_size_outlives_many_others():
    model, library = segmenter(), Torch()
    compiled, graph = compile_for("direct", model), library.torch.cuda.CUDAGraph()
    feeds = random_inputs(model, height=9, width=6)
    tensor = library.put(feeds["x"])
    compiled(tensor)
    with library.torch.cuda.graph(graph):
        result = compiled(tensor)
    for height in range(10, 27):
        compiled(**random_inputs(model, height=height, width=6))
    graph.replay()
    np.testing.assert_allclose(library.get(result), by_onnxruntime(model, feeds)[0], 1e-4, 1e-4)


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return 4096 * int(pages.read().split()[1])


@pytest.mark.slow
def test_memory_stays_bounded_through_a_thousand_sizes():
    """Each size makes a table and a result of 0.25 MB: half a gigabyte, if all were kept."""
    model = sequence_net(
        """at = Range(zero, l, one)  f = Cast<to=1>(at)  column = Unsqueeze(f, at1)
        p = Mul(column, rates)  x = Add(e, p)  y = MatMul(x, dense)""",
        rates=(16,),
    )
    compiled = ci8.compile(model, device="cpu")
    for length in range(4000, 5050):
        ids = np.zeros((1, length), np.int64)
        compiled(ids, ids)
        if length == 4050:
            before = resident_bytes()
    assert resident_bytes() - before < 50e6
