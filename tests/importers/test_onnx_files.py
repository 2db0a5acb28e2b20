"""ONNX files as tools really leave them: what onnxruntime opens gives the clean file's result."""

import os
import random

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import tvm_cudnn_int8 as ci8
from support.models import images, run_onnxruntime, small_resnet
from tvm_cudnn_int8._data.onnx_file import replace_nodes
from tvm_cudnn_int8.importers import read_model

X = images(2)


def reversed_nodes(model):
    replace_nodes(model.graph, list(model.graph.node)[::-1])


def shuffled_nodes(model):
    replace_nodes(model.graph, random.Random(0).sample([*model.graph.node], len(model.graph.node)))


def long_domain(model):
    for part in (*model.graph.node, *model.opset_import):
        part.domain = "ai.onnx"


def negative_batch(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1


def sparse_weights(model):
    tensor = model.graph.initializer.pop(0)
    values = numpy_helper.to_array(tensor)
    kept = numpy_helper.from_array(values[values != 0], tensor.name)
    indices = numpy_helper.from_array(np.argwhere(values))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(kept, indices, values.shape))


def repeated_initializer(model):
    model.graph.initializer.append(model.graph.initializer[0])


def stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("r1", 1, [1, 16, 64, 64]))


@pytest.fixture(scope="module")
def clean():
    return run_onnxruntime(ci8.quantize(small_resnet(), X), X)


@pytest.mark.parametrize(
    "change",
    [
        *(reversed_nodes, shuffled_nodes, long_domain, negative_batch),
        *(sparse_weights, repeated_initializer, stale_shapes),
    ],
)
def test_an_untidy_model_gives_the_clean_result(change, clean, tmp_path):
    model, path = small_resnet(), tmp_path / "model.onnx"
    change(model)
    onnx.save(model, path)
    expected = run_onnxruntime(small_resnet(), X)
    np.testing.assert_array_equal(run_onnxruntime(path, X), expected)
    assert read_model(path) == read_model(model)
    np.testing.assert_array_equal(run_onnxruntime(ci8.quantize(model, X), X), clean)
    compiled = ci8.compile(path, device="cpu")
    assert (compiled.report.convs_offloaded, compiled.report.declined) == (2, ())
    np.testing.assert_allclose(compiled(X), expected, atol=1e-5)
    assert model == onnx.load(path), "the caller's model must not change"


def test_sorting_sees_into_branches_and_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "mine": 1]>
        g (float[2] x, bool c) => (float[2] y) {
            y = If(c) <
                then_branch = a () => (float[2] t) { t = Neg(u)  u = Abs(late) },
                else_branch = b () => (float[2] e) { e = Neg(x) }>
            late = mine.f(x)
        }
        <domain: "mine", opset_import: ["": 17]> f (p) => (r) { r = Neg(q)  q = Abs(p) }""")
    onnx.checker.check_model(read_model(model))  # which insists on the order


def save_with_external_data(folder):
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(small_resnet(), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


@pytest.mark.parametrize("layout", ["download cache", "hard links", "linked folder"])
def test_external_data_behind_links(layout, tmp_path):
    blobs, view = save_with_external_data(tmp_path / "blobs").parent, tmp_path / "view"
    if layout == "linked folder":
        view.symlink_to(blobs)
    else:
        view.mkdir()
        for index, name in enumerate(("model.onnx", "data")):
            blob = (blobs / name).rename(blobs / str(index))
            (os.link if layout == "hard links" else os.symlink)(blob, view / name)
    expected = run_onnxruntime(view / "model.onnx", X)
    np.testing.assert_array_equal(run_onnxruntime(read_model(view / "model.onnx"), X), expected)


def test_external_data_that_cannot_be_used(tmp_path):
    path = save_with_external_data(tmp_path / "model")
    data = path.with_name("data")
    with pytest.raises(ValueError, match="the model cannot be used: it lacks its external data"):
        read_model(onnx.load(path, load_external_data=False))
    os.truncate(data, data.stat().st_size - 1)
    with pytest.raises(ValueError, match="external data, data, is cut short"):
        read_model(path)
    data.symlink_to(data.rename(tmp_path / "private"))
    with pytest.raises(ValueError, match="outside its folder"):
        read_model(path)


def parsed(nodes, x="float[1,3,8,8]"):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({x} x) => (float y) {{ {nodes} }}'
    return onnx.parser.parse_model(text)


def sizes(*values):
    return f"Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>()"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed("y = Add(x, gone)"), r"node 'y' \(Add\) needs the tensor 'gone'"),
        (parsed("z = Relu(x)"), "an output needs the tensor 'y'"),
        (parsed("y = Add(x, z)  z = Relu(y)"), "cycle"),
        (parsed("y = Relu(x)  y = Neg(x)"), "'y', which exists already"),
        (parsed("y = Relu(x)", "seq(float[2])"), "input 'x' is not a tensor"),
        (onnx.ModelProto(), "no outputs"),
        (parsed("y = Relu(x)", "float[n,3,1000000,1000000]"), "input 'x' is too large"),
        (parsed("y = Relu(x)", "float[1000000000,3,8,8]"), "input 'x' is too large"),
        (parsed(f"s = {sizes(1, 1, 99999, 99999)}  y = Tile(x, s)"), r"\(Tile\) is too large"),
        (parsed(f"s = {sizes(15000, 15000)}  y = ConstantOfShape(s)"), "0.9 GB.*computed constant"),
        (
            parsed(f"n = {sizes(15000)}  s = Concat<axis = 0>(n, n)  y = ConstantOfShape(s)"),
            "computed constant",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_model_is_refused_with_the_cause(model, message):
    with pytest.raises(ValueError, match=message):
        ci8.compile(model, device="cpu")
    with pytest.raises(ValueError, match=message):
        ci8.quantize(model, X)


def test_two_tensors_of_one_name():
    model = small_resnet()
    model.graph.initializer[1].name = "w1"
    with pytest.raises(ValueError, match="two different tensors are named 'w1'"):
        ci8.compile(model)


def test_a_tensor_that_lacks_values():
    model = small_resnet()
    model.graph.initializer[0].dims[0] = 10**9
    with pytest.raises(ValueError, match="tensor 'w1' does not hold what its shape"):
        ci8.compile(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x14\0\0\0ORTM\0\0", "onnxruntime's own format"),
        (b"PK\3\4 and then nothing", "archive that is damaged"),
        (b'\x10\0\0\0\0\0\0\0{"weight"', "safetensors"),
        (small_resnet().SerializeToString().replace(b"second", b"sec\xff\xffd"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_called_what_it_is(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_model(tmp_path / "model.onnx")
