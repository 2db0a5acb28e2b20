"""What TFLite's schema allows and today's converter seldom writes, against the interpreter."""

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.layer_by_layer import compile_tflite, results_of
from support.lite import in_tensorflow
from support.lite.handmade import Graph, Tensor, constant, graph, op
from tvm_cudnn_int8.importers import read_model

pytestmark = pytest.mark.xdist_group("tflite")

RANDOM = np.random.default_rng(0)
IMAGE = 2, 4, 5, 3
RELU, RELU6, TANH = 1, 3, 4
VALID = 1
UNIT = {"strideH": 1, "strideW": 1}


def floats(*shape):
    return Tensor(shape or IMAGE)


def integers(*shape):
    return Tensor(shape or IMAGE, "int32")


def quantized(scale, zero_point=0, shape=IMAGE, **settings):
    return Tensor(shape, "int8", scale, zero_point, **settings)


def weights(*shape):
    return constant(RANDOM.normal(size=shape), "float32")


def int8_weights(shape, scale, dtype="int8", **settings):
    return constant(RANDOM.integers(-127, 128, shape).astype(dtype), dtype, scale, **settings)


def sample(tensor, random):
    if tensor.dtype == "bool":
        return random.random(tensor.shape) < 0.5
    if tensor.dtype == "float32":  # halves, so that there are ties
        return (random.integers(-9, 10, tensor.shape) / 2).astype("f4")
    low = 0 if tensor.dtype == "uint8" else -100
    return random.integers(low, 100, tensor.shape).astype(tensor.dtype)


def assert_as_interpreted(content, inputs, folder, steps=0):
    expected = in_tensorflow("interpreting.run", content, inputs)
    model = compile_tflite(content, folder)
    for actual, wanted in zip(results_of(model, inputs), expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        bound = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps
        np.testing.assert_allclose(actual.astype(float), wanted, rtol=0, atol=bound)
    return model


def check(graphs, folder, steps=0, **settings):
    random = np.random.default_rng(1)
    inputs = [sample(tensor, random) for tensor in graphs[0].inputs]
    content = in_tensorflow("writing.write", graphs, **settings)
    return assert_as_interpreted(content, inputs, folder, steps), inputs


def two_of_each(name=""):
    a, b, low, high = (Tensor(IMAGE, name=name) for _ in range(4))
    return graph(op("SUB", [a, b], low, "Sub"), op("MAXIMUM", [a, b], high))


@pytest.mark.parametrize("name", ["", "same"])
def test_tensors_need_no_names_of_their_own(name, tmp_path):
    check([two_of_each(name)], tmp_path)


def test_a_signature_may_use_one_name_for_an_input_and_an_output(tmp_path):
    model, (a, b) = check([two_of_each()], tmp_path, signature=(["x", "y"], ["y", "x"]))
    np.testing.assert_array_equal(model(y=b, x=a)[0], a - b)


def test_an_output_may_be_an_input_a_constant_or_another_output(tmp_path):
    x, y, fixed = floats(), floats(), constant([1, 2], "int8", 0.5)
    check([Graph([x], [y, x, y, fixed], [op("NEG", [x], y)])], tmp_path)


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_op_may_be_named_by_either_field(field, tmp_path):
    check([two_of_each()], tmp_path, code_fields=[field])


def test_weights_behind_the_flatbuffer(tmp_path):
    dense = op("FULLY_CONNECTED", [floats(2, 6), weights(3, 6), weights(3)], floats(2, 3))
    content = in_tensorflow("writing.write", [graph(dense)])
    moved = in_tensorflow("writing.with_weights_behind", content)
    assert_as_interpreted(moved, [RANDOM.random((2, 6), "f4")], tmp_path)
    with pytest.raises(ValueError, match="cut short"):
        compile_tflite(moved[:-20], tmp_path)


@pytest.mark.parametrize("form", ["float", pytest.param("int8", marks=pytest.mark.slow)])
def test_sparse_weights(form, tmp_path):
    assert_as_interpreted(*in_tensorflow("converting.pruned", form), tmp_path)


def unscaled_ops():
    """Each result has another scale than its operands, which these ops never look at."""
    x, other = quantized(0.5, 3), quantized(0.2, -7)
    return graph(
        op("CAST", [x], floats()),
        op("CAST", [x], integers()),
        op("CAST", [Tensor(IMAGE, "uint8", 0.1, 128)], quantized(0.3, 5)),
        op("MAXIMUM", [x, other], quantized(1.0)),
        op("RESHAPE", [x, constant([2, 60])], quantized(1.0, shape=(2, 60))),
        op("TRANSPOSE", [x, constant([0, 2, 1, 3])], quantized(1.0, shape=(2, 5, 4, 3))),
        op("GATHER", [x, constant([1, 0])], quantized(1.0), "Gather"),
    )


def scales_by_axis():
    scales, middle = [0.1, 0.2, 0.3, 0.4, 0.5], floats()
    along_width = quantized(scales, axis=2)
    return graph(
        op("MAX_POOL_2D", [floats()], middle, "Pool2D", filterHeight=1, filterWidth=1, **UNIT),
        op("QUANTIZE", [middle], quantized([0.13, 0.21, 0.37], axis=3)),
        op("DEQUANTIZE", [along_width], floats()),
    )


def biases_with_other_scales():
    filters = int8_weights((4, 1, 1, 3), [0.01, 0.02, 0.03, 0.04])
    bias = constant([3000, -2000, 1000, 0], "int32", [1.0] * 4)
    result = quantized(2.0, shape=(2, 4, 5, 4))
    return graph(op("CONV_2D", [quantized(0.5, 3), filters, bias], result, "Conv2D", **UNIT))


def four_bit_weights():
    nibbles = RANDOM.integers(0, 256, 12).astype("u1")
    matrix = Tensor((4, 6), "int4", 0.1, data=nibbles)
    x, y = quantized(0.5, 3, (2, 6)), quantized(1.0, 0, (2, 4))
    return graph(op("FULLY_CONNECTED", [x, matrix, None], y, "FullyConnected"))


def no_options():
    x = floats()
    return graph(
        op("CONCATENATION", [x, x], floats(4, 4, 5, 3)),
        op("SUM", [x, constant([1])], floats(2, 5, 3)),
        op("SUM", [x, constant([])], floats(), "Reducer"),
        op("GATHER", [x, constant(1)], floats(4, 5, 3)),
        op("LEAKY_RELU", [x], floats()),
        op("FULLY_CONNECTED", [x, weights(2, 15), None], floats(8, 2)),
    )


def shapes_left_out():
    """The interpreter works them out, and so must we."""
    a, b, c = Tensor(()), Tensor(()), Tensor(())
    return graph(
        op("CONV_2D", [floats(), weights(6, 1, 1, 3), weights(6)], a, "Conv2D", **UNIT),
        op("DEPTHWISE_CONV_2D", [a, weights(1, 2, 2, 6), weights(6)], b, "DepthwiseConv2D", **UNIT),
        op("RESHAPE", [b], c, "Reshape", newShape=[-1, 10, 3]),
        op(
            "SPLIT_V",
            [c, constant([3, -1]), constant(-2)],
            [Tensor(()), Tensor(())],
            "SplitV",
            numSplits=2,
        ),
    )


def slices():
    x = floats()

    def cut(*bounds, **masks):
        return op("STRIDED_SLICE", [x, *map(constant, bounds)], Tensor(()), "StridedSlice", **masks)

    return graph(
        cut([0, 1], [0, 3], [1, 1], ellipsisMask=1),
        cut([0, 0, 1], [2, 0, 3], [1, 1, 1], newAxisMask=2),
        cut([0, 1, 2, 0], [2, 2, 2, 3], [1, 1, 1, 1], offset=True),
        cut([1, 2, -1, 0], [2, 3, 0, 3], [1, 1, -2, 1], shrinkAxisMask=2, beginMask=2),
        op("TRANSPOSE", [x, constant([0, -1, 1, -2])], Tensor(())),
    )


def integer_arithmetic():
    x, divisor = integers(), constant([7, -3, 2])
    return graph(
        op("ADD", [x, divisor], integers(), "Add", fusedActivationFunction=RELU6),
        op("MUL", [x, divisor], integers(), "Mul", fusedActivationFunction=RELU),
        *(op(kind, [x, divisor], integers()) for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD")),
        op("MEAN", [x, constant([1])], integers(2, 5, 3), "Reducer"),
        op(
            "ONE_HOT",
            [x, constant(50), constant(2), constant(-1)],
            Tensor((), "int32"),
            "OneHot",
            axis=1,
        ),
        op("CAST", [x], Tensor(IMAGE, "bool")),
    )


def ties():
    x = floats()
    return graph(
        op("ROUND", [x], floats()),
        op("CAST", [x], integers()),
        op("CAST", [x], Tensor(IMAGE, "bool")),
        op("FLOOR_MOD", [x, constant([1.5, -1.5, 0.1], "float32")], floats()),
        op("ARG_MAX", [x, constant(2)], Tensor((), "int32"), "ArgMax", outputType=2),
        op("TOPK_V2", [x, constant(2)], [Tensor(()), Tensor((), "int32")]),
    )


def rare_ops():
    x, places = floats(), constant([[4, 0], [1, 1]])
    window = {"filterHeight": 2, "filterWidth": 3, "strideH": 2, "strideW": 1}
    blocks, edges, spread = constant([2, 3]), constant([[1, 1], [0, 1]]), Tensor(())
    return graph(
        op("L2_POOL_2D", [x], Tensor(()), "Pool2D", **window),
        op("SOFTMAX", [x], floats(), "Softmax", beta=0.3),
        op("SELECT", [Tensor((2,), "bool"), x, floats()], floats()),
        op("GATHER", [x, places], Tensor(()), "Gather", axis=2, batchDims=1),
        op("EMBEDDING_LOOKUP", [constant([2, 0]), int8_weights((3, 4), 0.1)], Tensor(())),
        op("SPACE_TO_BATCH_ND", [x, blocks, edges], spread),
        op("BATCH_TO_SPACE_ND", [spread, blocks, constant([[0, 1], [2, 0]])], Tensor(())),
        op("ZEROS_LIKE", [x], floats()),
    )


def transposed_convolutions():
    """To each size that a convolution with the same options would bring back to the input's."""
    x, filters = floats(), weights(2, 3, 3, 3)
    return graph(
        *(
            op(
                "TRANSPOSE_CONV",
                [constant([2, *size, 2]), filters, x],
                Tensor(()),
                "TransposeConv",
                padding=padding,
                strideH=2,
                strideW=2,
            )
            for padding, size in ((0, (8, 9)), (0, (7, 10)), (VALID, (9, 12)), (VALID, (10, 11)))
        )
    )


def lstm(time_major=False, peephole=None, **options):
    shape = (4, 2, 3) if time_major else (2, 4, 3)
    matrices = [weights(5, columns) for columns in (3, 5) for _ in range(4)]
    biases = [weights(5) for _ in range(4)]
    state = [Tensor((2, 5), fields={"isVariable": True}) for _ in range(2)]
    inputs = [floats(*shape), *matrices, *[peephole] * 3, *biases, None, None, *state, *[None] * 4]
    table, options["timeMajor"] = "UnidirectionalSequenceLSTM", time_major
    return graph(op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, Tensor(()), table, **options))


EXACT = {
    "fused_lstm": lambda: lstm(fusedActivationFunction=TANH),
    "fused_lstm_clipped": lambda: lstm(True, fusedActivationFunction=RELU, cellClip=0.5),
    **{
        make.__name__: make
        for make in (
            *(integer_arithmetic, no_options, rare_ops, scales_by_axis, shapes_left_out, slices),
            *(ties, transposed_convolutions, unscaled_ops),
        )
    },
}


@pytest.mark.parametrize("name", EXACT)
def test_ops(name, tmp_path):
    check([EXACT[name]()], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_ops_compile_for_cuda(name, tmp_path):
    model = compile_tflite(in_tensorflow("writing.write", [EXACT[name]()]), tmp_path, "cuda")
    assert model.report.convs_offloaded == model.report.convs_total


@pytest.mark.parametrize("make", [biases_with_other_scales, four_bit_weights])
def test_integer_layers(make, tmp_path):
    model, _ = check([make()], tmp_path, steps=1)
    assert (model.report.regions, model.report.declined) == (1, ())


def test_early_dynamic_range_weights_are_signed(tmp_path):
    matrix = int8_weights((3, 6), 0.1, "uint8")
    dense = op("FULLY_CONNECTED", [floats(1, 6), matrix, None], floats(1, 3), "FullyConnected")
    x = np.array([[127, -20, 3, 0, 55, -90]], "f4")  # which the interpreter's rounding keeps
    assert_as_interpreted(in_tensorflow("writing.write", [graph(dense)]), [x], tmp_path)


def loop(limit=None):
    """Doubles its input, `limit` times or as often as a second input says."""

    def state():
        return [Tensor((), "int32"), Tensor((), "int32"), floats()]

    bound = Tensor((), "int32") if limit is None else constant(limit)
    start, end, tested, before, after = [constant(0), bound, floats()], *(state() for _ in range(4))
    main = graph(op("WHILE", start, end, "While", condSubgraphIndex=1, bodySubgraphIndex=2))
    goes_on, after[1] = Tensor((), "bool"), before[1]
    steps = [op("ADD", [before[0], constant(1)], after[0]), op("ADD", before[2:] * 2, after[2])]
    test = Graph(tested, [goes_on], [op("LESS", tested[:2], goes_on)])
    return [main, test, Graph(before, after, steps)]


@pytest.mark.parametrize("limit", [0, 3])
def test_loops(limit, tmp_path):
    check(loop(limit), tmp_path)


def one_op(*description, **options):
    return [graph(op(*description, **options))]


WIDE = Tensor(IMAGE, "int16", 0.1), Tensor(IMAGE, "int16", 0.1)
# All that we know of and do not run, with what the message says.
REFUSED = {
    "ADD .*the interpreter would ignore it": one_op(
        "ADD", [floats(), floats()], floats(), "Add", fusedActivationFunction=TANH
    ),
    "CONV_2D .*strides must be positive": one_op(
        "CONV_2D", [floats(), weights(3, 1, 1, 3), weights(3)], floats()
    ),
    "FULLY_CONNECTED .*shuffled": one_op(
        "FULLY_CONNECTED", [floats(), weights(3, 3)], floats(), "FullyConnected", weightsFormat=1
    ),
    r"FlexErf \(it needs TensorFlow\)": one_op("FlexErf", [floats()], floats()),
    r"IF \(it branches": one_op("IF", [Tensor((), "bool")], floats()),
    r"RANDOM_UNIFORM \(it draws": one_op("RANDOM_UNIFORM", [integers(2)], floats()),
    r"READ_VARIABLE \(it keeps state": one_op("READ_VARIABLE", [Tensor((), "resource")], floats()),
    "RELU .*quantized to int16": one_op("RELU", [WIDE[0]], WIDE[1]),
    r"RFFT2D \(it has complex": one_op("RFFT2D", [floats()], Tensor(IMAGE, "complex64")),
    r"TFLite_Detection_PostProcess \(custom\)": one_op(
        "TFLite_Detection_PostProcess", [floats()], floats()
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM .*peepholes": [lstm(peephole=weights(5))],
    r"WHERE \(the size of its result": one_op("WHERE", [Tensor((3,), "bool")], integers()),
    "WHILE .*number of steps": loop(),
    "WHILE .*more than 50,000 ops": loop(10**9),
    "input or output .*is of string": one_op("GATHER", [Tensor((3,), "string")], floats()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_is_one_line_with_the_op_and_the_cause(message, tmp_path):
    (tmp_path / "model.tflite").write_bytes(in_tensorflow("writing.write", REFUSED[message]))
    with pytest.raises(ValueError, match=message) as refusal:
        ci8.compile(tmp_path / "model.tflite")
    assert "\n" not in str(refusal.value)


def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path):
    random, path, refusals = np.random.default_rng(0), tmp_path / "damaged.tflite", 0
    for graphs in ([rare_ops()], [shapes_left_out()], [biases_with_other_scales()], loop(2)):
        content = np.frombuffer(in_tensorflow("writing.write", graphs), "u1")
        for _ in range(100):
            damaged = content.copy()
            damaged[random.integers(8, len(content), 2)] = random.integers(0, 256, 2)
            path.write_bytes(damaged.tobytes())
            try:
                read_model(path)
            except ValueError as refusal:
                assert str(refusal).startswith(str(path)) and "\n" not in str(refusal)
                refusals += 1
    assert refusals > 100
