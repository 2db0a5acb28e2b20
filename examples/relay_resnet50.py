"""Quantizes a TensorFlow ResNet50 with Relay, and runs it with `-libs=cudnn` on TVM 0.19.

    python examples/relay_resnet50.py [--weights imagenet] [--model t4]

Only the first import is ours. docs/relay.md says how to install.
"""

import tvm_cudnn_int8  # isort: skip

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tvm
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tvm import relay
from tvm.contrib import graph_executor


def freeze(model: keras.Model) -> tf.compat.v1.GraphDef:
    """The model for one image, which is named "input"."""
    image = tf.TensorSpec((1, *model.input_shape[1:]), tf.float32, name="input")
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(image)
    return convert_variables_to_constants_v2(function).graph.as_graph_def(add_shapes=True)


def quantize(graph_def: tf.compat.v1.GraphDef, shape: list[int]) -> tuple[tvm.IRModule, dict]:
    mod, params = relay.frontend.from_tensorflow(graph_def, layout="NHWC", shape={"input": shape})
    with relay.quantize.qconfig(calibrate_mode="global_scale", global_scale=8.0):
        return relay.quantize.quantize(mod, params), params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", help="'imagenet' or a Keras file; random if left out")
    parser.add_argument("--model", default="t4", help="the GPU, as in the target's -model")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--save", type=Path, help="where to keep the quantized graph, as JSON")
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        frozen = Path(folder, "resnet50.pb")
        model = keras.applications.ResNet50(weights=arguments.weights)
        frozen.write_bytes(freeze(model).SerializeToString())
        graph_def = tf.compat.v1.GraphDef.FromString(frozen.read_bytes())

    mod, params = quantize(graph_def, [1, 224, 224, 3])
    if arguments.save:
        arguments.save.write_text(tvm.ir.save_json(mod))

    target = tvm.target.Target(
        f"cuda -model={arguments.model} -libs=cudnn", host="llvm -mcpu=cascadelake"
    )
    with tvm.transform.PassContext(opt_level=3):
        lib = relay.build(mod, target, params=params)
    print(tvm_cudnn_int8.relay.report(lib))

    module = graph_executor.GraphModule(lib["default"](tvm.device(arguments.device)))
    image = np.random.default_rng(0).normal(0, 8, (1, 224, 224, 3)).astype("float32")
    module.set_input("input", image)
    module.run()
    probabilities = module.get_output(0).numpy()[0]
    print(f"Top class: {probabilities.argmax()}, with probability {probabilities.max():.4f}")


if __name__ == "__main__":
    main()
