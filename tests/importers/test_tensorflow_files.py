"""Files that TensorFlow, Keras and the TFLite converter made, against their own runtimes."""

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support import produced
from support.commands import command_runner
from support.running import dtypes_of, layers_of

pytestmark = pytest.mark.xdist_group("tensorflow")
FLOAT_NOISE = 0.01  # of a step
CLASSIFIERS = [
    "float.tflite",
    "frozen.pb",
    "saved_model",
    pytest.param("classifier.h5", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    yield from produced.made_by("make_tensorflow_files.py", ["tensorflow", "tf2onnx"], folder)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return command_runner(capsys)


@pytest.mark.parametrize(
    "name", [*CLASSIFIERS, "float16.tflite", "decoder_float.tflite", "decoder.keras"]
)
def test_float_models(files, name):
    assert max(errors.max() for errors in produced.run_offloaded(files / name)) < FLOAT_NOISE


def test_full_integer_tflite(files):
    """TFLite rounds in fixed point, so a result may be a step from ours."""
    (errors,) = produced.run_offloaded(files / "int8.tflite")
    assert errors.max() < 2.1 and errors.mean() < 0.5
    layers = layers_of(ci8.compile(files / "int8.tflite", device="cpu"))
    assert dtypes_of(layers).isdisjoint({"float16", "float32"})


def test_tflite_of_uint8_takes_another_batch(files):
    shapes = {"image": (6, 16, 16, 3)}
    (errors,) = produced.run_offloaded(files / "uint8_batch1.tflite", input_shapes=shapes)
    assert errors.max() < 2.1 and errors.mean() < 0.5


def test_full_integer_tflite_with_two_inputs_and_outputs(files):
    for errors in produced.run_offloaded(files / "decoder_int8.tflite"):
        assert errors.mean() < 1


def test_rarer_tflite_ops(files):
    inputs, expected = produced.recorded(files / "odds.tflite")
    model = ci8.compile(files / "odds.tflite", device="cpu")
    assert model.report.convs_offloaded == 2
    assert max(e.max() for e in produced.errors_in_steps(model(**inputs), expected)) < FLOAT_NOISE


def test_outputs_keep_the_names_of_their_keras_layers(files, cli):
    path = files / "decoder.keras"
    cli(f"run {path} --input {path}.in.npz --output y.npz --device cpu")
    assert list(np.load("y.npz")) == ["mask", "depth"]


@pytest.mark.parametrize("name", [*CLASSIFIERS[1:], "int8.tflite"])
def test_commands_that_run(files, cli, name):
    produced.assert_commands_run(cli, files / name, 2.1 if "int8" in name else FLOAT_NOISE)


@pytest.mark.parametrize("name", [*CLASSIFIERS, "decoder_float.tflite", "decoder.keras"])
def test_commands_that_quantize(files, cli, name):
    produced.assert_commands_quantize(cli, files / name)


@pytest.mark.slow
def test_a_frozen_graph_takes_a_shape_by_its_node_name(files):
    shapes = {"image": (6, 16, 16, 3)}
    (errors,) = produced.run_offloaded(files / "frozen.pb", input_shapes=shapes)
    assert errors.max() < FLOAT_NOISE


def test_an_unsupported_tflite_op_is_named(files):
    with pytest.raises(ValueError, match=r"not supported: WHERE \(the size of its result"):
        ci8.compile(files / "unsupported.tflite")


def test_files_that_are_cut_short(files, tmp_path):
    for name, shares in {"int8.tflite": np.linspace(0, 0.99, 20), "frozen.pb": [0.5]}.items():
        content = (files / name).read_bytes()
        for share in shares:
            (tmp_path / name).write_bytes(content[: int(share * len(content))])
            with pytest.raises(
                ValueError, match=r"is empty|cut short|cannot be read as a TensorFlow"
            ):
                ci8.compile(tmp_path / name)
