"""The quantizer on old opsets, on transformers, and on other models that are not plain CNNs."""

import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import images, onnx_model, run_onnxruntime
from support.running import ops_of
from tvm_cudnn_int8.quantize.opsets import with_recent_opset

SAMPLES = images(8, 12)
FLOAT16 = onnx.TensorProto.FLOAT16


def in_opset(opset, op, *constants, **attributes):
    net = FloatNet(12)
    x = net.op(
        op, "middle", net.conv("first", "image", 3, 8), *map(net.constant, constants), **attributes
    )
    net.conv("y", x, 8, 4)
    return onnx_model(net.nodes, {"image": ["n", 3, 12, 12]}, {"y": None}, net.constants, opset)


@pytest.mark.parametrize(
    "original",
    [
        in_opset(10, "Resize", [1, 1, 2, 2], mode="linear"),
        in_opset(10, "Resize", [1, 1, 1.5, 2.5], mode="nearest"),
        in_opset(10, "Resize", [1, 1, 0.75, 0.4], mode="nearest"),
        in_opset(10, "Resize", [1, 1, 0.75, 1.5], mode="nearest"),
        in_opset(9, "Upsample", [1, 1, 2, 2], mode="linear"),
        in_opset(9, "Upsample", [1, 1, 3, 3]),
        in_opset(7, "Upsample", scales=[1.0, 1.0, 2.0, 3.0], mode="linear"),
        in_opset(7, "Upsample", scales=[1.0, 1.0, 1.5, 3.0]),
        in_opset(9, "Softmax", axis=2),
        in_opset(10, "Clip", min=0.0, max=1.0),
        in_opset(10, "Pad", pads=[0, 0, 1, 2, 0, 0, 2, 1], value=0.5),
    ],
    ids=lambda model: f"{model.graph.node[1].op_type}{model.opset_import[0].version}",
)
def test_old_opsets_keep_their_meaning(original):
    expected, quantized = run_onnxruntime(original, SAMPLES), ci8.quantize(original, SAMPLES)
    assert relative_error(run_onnxruntime(quantized, SAMPLES), expected) < 0.03
    assert relative_error(ci8.compile(quantized, device="cpu")(SAMPLES), expected) < 0.03


def test_a_conversion_that_changes_the_function_is_refused(monkeypatch):
    def forget(model):  # as older releases of onnx do
        for node in model.graph:
            node.attributes.pop("coordinate_transformation_mode", None)

    monkeypatch.setattr(sys.modules[with_recent_opset.__module__], "_keep_old_sampling", forget)
    with pytest.raises(ValueError, match=r"'middle' \(Resize\) computes something else"):
        ci8.quantize(in_opset(10, "Resize", [1, 1, 2, 2], mode="linear"), SAMPLES)


def encoder(masking, hidden):
    """A BERT block, from token ids and a mask. One channel of its residual stream is huge."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
    block (int64[n, 8] ids, int64[n, 8] mask) => (float[n, 8, 32] y)
    <int64[4] heads = {{0, 8, 2, 16}}, int64[3] flat = {{0, 8, 32}}, int64[2] inner = {{1, 2}},
     float zero = {{0}}> {{
        x = Gather(table, ids)
        normed = LayerNormalization(x, gain)
        q0 = MatMul(normed, wq)  q1 = Add(bias, q0)  q2 = Reshape(q1, heads)
        k0 = MatMul(normed, wk)  k1 = Reshape(k0, heads)
        v0 = MatMul(normed, wv)  v1 = Reshape(v0, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(q2)
        k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v = Transpose<perm = [0, 2, 1, 3]>(v1)
        scores = MatMul(q, k)
        wide = Unsqueeze(mask, inner)  kept = Cast<to = 9>(wide)
        {masking}
        shares = Softmax(masked)
        mixed = MatMul(shares, v)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(rows, flat)
        projected = MatMul(joined, wo)
        sum = Add(projected, x)
        again = LayerNormalization(sum, gain)
        y = MatMul(again, last)
    }}""")
    random = np.random.default_rng(0)
    constants = {
        name: random.normal(0, 0.15, (32, 32)) for name in ("wq", "wk", "wv", "wo", "last")
    }
    constants |= {"table": random.normal(size=(50, 32)), "bias": random.normal(size=32)}
    constants |= {"gain": np.array([0.01] + [20] * 31), "hidden": np.array(hidden)}
    constants["table"][:, 0] += 120
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype("f4"), name))
    return model


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
@pytest.mark.parametrize(
    "masking",
    [
        "masked = Where(kept, scores, hidden)",
        "penalty = Where(kept, zero, hidden)  masked = Add(scores, penalty)",
    ],
)
def test_masks_and_the_residual_stream_stay_float(masking, hidden):
    original, random = encoder(masking, hidden), np.random.default_rng(1)
    ids, mask = random.integers(0, 50, (16, 8)), np.arange(8) < random.integers(2, 9, (16, 1))
    samples = {"ids": ids, "mask": mask.astype(np.int64)}
    quantized = ci8.quantize(original, samples)
    nodes = quantized.graph.node
    rounded = {n.input[0].removesuffix("_scaled") for n in nodes if n.op_type == "QuantizeLinear"}
    assert rounded == {"normed", "joined", "again"}
    halved = [n.input[0] for n in nodes if n.op_type == "Cast" and n.attribute[0].i == FLOAT16]
    assert {name.partition("_")[0] for name in halved} == {"x", "sum", "q1", "k0", "v0"}
    assert sum(node.op_type == "Reshape" for node in nodes) == 4
    expected = run_onnxruntime(original, *samples.values())
    model = ci8.compile(quantized, device="cpu")
    # The engine makes the queries, keys and values in one product. Attention is the float one.
    report = model.report
    assert (report.regions, report.int8_products, report.float_products) == (1, 3, 1)
    assert relative_error(model(**samples), expected) < 0.03


def test_a_stream_too_large_for_float16_stays_float32():
    original = encoder("masked = Where(kept, scores, hidden)", -np.inf)
    (table,) = (tensor for tensor in original.graph.initializer if tensor.name == "table")
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table) * 1000, "table"))
    ids = np.random.default_rng(1).integers(0, 50, (16, 8))
    quantized = ci8.quantize(original, {"ids": ids, "mask": np.ones_like(ids)})
    results = (run_onnxruntime(model, ids, np.ones_like(ids)) for model in (quantized, original))
    assert relative_error(*results) < 0.03


def layer_norm(net, x):
    x = net.op("Transpose", "last", x, perm=[0, 2, 3, 1])
    x = net.op("LayerNormalization", "normed", x, net.constant(np.ones(16)))
    return net.op("Transpose", "first", x, perm=[0, 3, 1, 2])


def instance_norm(net, x):
    return net.op("InstanceNormalization", "normed", x, *map(net.constant, np.ones((2, 16))))


def group_norm(net, x):
    x = net.op("Reshape", "groups", x, net.constant([0, 4, -1], np.int64))
    x = net.op("InstanceNormalization", "normed", x, *map(net.constant, np.ones((2, 4))))
    return net.op("Reshape", "planes", x, net.constant([0, 16, 12, 12], np.int64))


def spelled_rms_norm(net, x):
    mean = net.op("ReduceMean", "mean", net.op("Mul", "square", x, x), axes=[1])
    size = net.op("Sqrt", "size", net.op("Add", "safe", mean, net.constant(1e-5)))
    return net.op("Div", "normed", x, size)


def halved_in(model):
    casts = (n for n in model.graph.node if n.op_type == "Cast" and n.attribute[0].i == FLOAT16)
    return {node.input[0].removesuffix("_before_cast") for node in casts}


@pytest.mark.parametrize("norm", [layer_norm, instance_norm, group_norm, spelled_rms_norm])
def test_what_a_norm_reads_is_stored_as_float16(norm):
    net = FloatNet(12)
    x = norm(net, net.silu("x", net.conv("stem", "image", 3, 16, 3)))
    original = net.model(net.op("Softmax", "y", net.conv("head", x, 16, 4), axis=1))
    quantized = ci8.quantize(original, SAMPLES)
    assert halved_in(quantized) == {"x"}
    model = ci8.compile(quantized, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert relative_error(model(SAMPLES), run_onnxruntime(original, SAMPLES)) < 0.03


@pytest.mark.parametrize("gain", [1e-6, 1e5])
def test_what_a_norm_reads_stays_float32_if_float16_cannot_hold_it(gain):
    net = FloatNet(12)
    x = instance_norm(net, net.conv("stem", "image", 3, 16, 3, gains=gain))
    assert not halved_in(ci8.quantize(net.model(net.conv("head", x, 16, 4)), SAMPLES))


def test_layers_that_read_a_norm_moved_and_unmoved_share_its_integers():
    net = FloatNet(12)
    x = layer_norm(net, net.conv("stem", "image", 3, 16, 3))
    dense = net.op("MatMul", "dense", "normed", net.constant(net.random.normal(size=(16, 4))))
    quantized = ci8.quantize(net.model(dense, net.conv("head", x, 16, 4)), SAMPLES)
    constants = {tensor.name: tensor.raw_data for tensor in quantized.graph.initializer}
    assert constants["normed_scaled_scale"] == constants["first_scale"]


def test_a_detectors_box_decoding_stays_float():
    """As YOLO's: the mean of a softmax over 16 distances, taken by a convolution."""
    net = FloatNet(12)
    x = net.conv("head", net.silu("x", net.conv("stem", "image", 3, 16, 3)), 16, 64)
    x = net.op("Reshape", "sides", x, net.constant([0, 4, 16, 144], np.int64))
    x = net.op("Softmax", "shares", net.op("Transpose", "bins", x, perm=[0, 2, 1, 3]), axis=1)
    x = net.op("Conv", "distances", x, net.constant(np.arange(16).reshape(1, 16, 1, 1)))
    quantized = ci8.quantize(net.model(net.op("Mul", "y", x, net.constant(32))), SAMPLES)
    rounded = {node.input[0] for node in quantized.graph.node if node.op_type == "QuantizeLinear"}
    assert rounded == {"image", "x_scaled"}
    report = ci8.compile(quantized, device="cpu").report
    assert (report.regions, report.declined) == (1, ())


def test_two_branches_that_are_summed_before_an_activation():
    """As in FastViT. onnxruntime fuses these in a way that loses the branch that we ask for."""
    net = FloatNet(12)
    x = net.conv("stem", "image", 3, 6)
    branches = [net.conv(f"branch{size}", x, 6, 12, size, group=6) for size in (7, 3)]
    for order in (branches, branches[::-1]):
        x = net.op("Relu", "x", net.op("Add", "sum", *order))
        original = net.model(net.conv("y", x, 12, 4))
        del net.nodes[-3:]
        actual = ci8.compile(ci8.quantize(original, SAMPLES), device="cpu")(SAMPLES)
        assert relative_error(actual, run_onnxruntime(original, SAMPLES)) < 0.04


def test_padding_with_minus_infinity_before_a_max_pool():
    net = FloatNet(12)
    pads = net.constant([0, 0, 0, 0, 0, 0, 1, 1], np.int64)
    x = net.op("Pad", "padded", net.conv("first", "image", 3, 8), pads, net.constant(-np.inf))
    x = net.op("MaxPool", "pooled", x, kernel_shape=[3, 3], strides=[2, 2])
    original = net.model(net.conv("y", x, 8, 4))
    model = ci8.compile(ci8.quantize(original, SAMPLES), device="cpu")
    assert model.report.declined == ()
    assert ops_of(model) == ["pointwise", "conv", "max_pool", "conv"]
    assert relative_error(model(SAMPLES), run_onnxruntime(original, SAMPLES)) < 0.03
