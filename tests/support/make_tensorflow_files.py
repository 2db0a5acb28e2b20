"""Writes small models with TensorFlow, each beside an .npz file of its own inputs and outputs.

It runs as a program, since TensorFlow and TVM may not share a process.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

RANDOM = np.random.default_rng(0)
IMAGES = (RANDOM.normal(size=(6, 16, 16, 3)) + RANDOM.normal(size=(6, 1, 1, 3))).astype("f")


def seeded(model):
    for weights in model.weights:
        if weights.ndim == 1:
            positive = weights.name in ("gamma", "moving_variance")
            weights.assign(RANDOM.uniform(*(0.7, 1.3) if positive else (-0.2, 0.2), weights.shape))
    return model


def classifier():
    """The layers of Keras's ResNet and MobileNets."""
    image = keras.Input((16, 16, 3), name="image")
    x = layers.Conv2D(16, 3, 2)(layers.ZeroPadding2D(((1, 2), (2, 1)))(image))
    x = layers.ReLU()(layers.BatchNormalization()(x))
    skip = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    x = layers.ReLU(6)(layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(skip))
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    x = layers.Multiply()([x, layers.Conv2D(32, 1, activation="sigmoid")(gate)])
    x = layers.Add()([layers.Conv2D(16, 1)(x), skip])
    x = layers.Conv2D(24, 2, 2, padding="same", activation="hard_silu")(x)
    x = layers.Dense(10, name="scores")(layers.Flatten()(x))
    return seeded(keras.Model(image, x))


def decoder():
    """Two inputs and two outputs, with the ways to grow and to cut an image."""
    image, other = keras.Input((16, 16, 3), name="image"), keras.Input((16, 16, 3), name="other")
    top = layers.LeakyReLU(0.1)(layers.Conv2D(8, 3, padding="same", dilation_rate=2)(image - other))
    x = layers.AveragePooling2D(3, 2, "same")(top)
    x = layers.Conv2D(8, 3, padding="same", groups=2, activation="silu")(x)
    grown = [
        layers.Conv2DTranspose(4, 3, 2, "same", activation="relu")(x),
        layers.Conv2DTranspose(4, 2, 2)(x),
        layers.UpSampling2D(interpolation="bilinear")(x),
        layers.UpSampling2D()(x),
        layers.Resizing(16, 16, "nearest")(x),
    ]
    x = layers.Cropping2D(((1, 0), (0, 2)))(layers.Concatenate()([top[..., 2:], *grown]))
    left, right = keras.ops.split(layers.Conv2D(8, 1)(x), 2, axis=-1)
    mask = layers.Conv2D(3, 1, activation="softmax", name="mask")(left)
    return seeded(keras.Model([image, other], [mask, layers.Conv2D(2, 1, name="depth")(right)]))


def traced(model, batch=None):
    specs = [tf.TensorSpec((batch, *x.shape[1:]), name=x.name) for x in model.inputs]
    function = tf.function(lambda *xs: model(xs if len(xs) > 1 else xs[0]), autograph=False)
    return convert_variables_to_constants_v2(function.get_concrete_function(*specs))


def record(name, inputs, outputs):
    np.savez(f"{name}.in.npz", **inputs)
    np.savez(f"{name}.out.npz", *outputs)


def write_tflite(name, function, arrays, ends=None, weights=None):
    """`ends` is the type of a full-integer model's inputs and outputs."""
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if ends or weights:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if weights:
        converter.target_spec.supported_types = [weights]
    if ends:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = ends
        rows = range(len(IMAGES))
        converter.representative_dataset = lambda: ([a[[i]] for a in arrays] for i in rows)
    content = converter.convert()
    with open(name, "wb") as stream:
        stream.write(content)
    plain = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(model_content=content, experimental_op_resolver_type=plain)
    interpreter.allocate_tensors()
    inputs, ports = {}, interpreter.get_input_details()
    for port, array in zip(ports, arrays, strict=True):
        scale, zero_point = port["quantization"]
        if scale:
            limits = np.iinfo(port["dtype"])
            array = (np.rint(array / scale) + zero_point).clip(limits.min, limits.max)
        inputs[port["name"]] = array.astype(port["dtype"])
    results = []
    for index in range(len(IMAGES)):
        for port in ports:
            interpreter.set_tensor(port["index"], inputs[port["name"]][[index]])
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(o["index"]) for o in interpreter.get_output_details()]
        )
    record(name, inputs, map(np.concatenate, zip(*results, strict=True)))


def odds_and_ends(x):
    y = tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "REFLECT")
    y = tf.nn.conv2d(y, RANDOM.normal(0, 0.3, (4, 4, 3, 8)).astype("f"), 1, "VALID")
    padded = tf.pad(y, [[0, 0], [1, 0], [0, 1], [0, 2]], constant_values=1.5)
    return [
        tf.maximum(padded, -0.5)[:, ::-2, 3:-1, 1],
        tf.compat.v1.image.resize_bilinear(y, (21, 9), align_corners=True),
        tf.compat.v1.image.resize_nearest_neighbor(y, (21, 9)),
        tf.nn.space_to_depth(y, 2) - tf.range(32.0),
        tf.nn.depth_to_space(y, 2),
        tf.reduce_max(tf.tanh(y), (1, 2)),
        tf.reduce_sum(y, -1),
        tf.transpose(y, (0, 3, 1, 2)),
        tf.stack(tf.unstack(y, axis=-1)[:2], 1),
        tf.reshape(y, (tf.shape(y)[0], -1, 4)),
        tf.nn.log_softmax(y) / 3,
        tf.nn.conv3d(
            y[..., None], RANDOM.normal(size=(2, 3, 3, 1, 2)).astype("f"), [1] * 5, "SAME"
        ),
    ]


def main():
    keras.utils.set_random_seed(0)
    model, both = classifier(), [IMAGES, IMAGES[::-1]]
    function, expected = traced(model), [model(IMAGES)]
    tf.io.write_graph(function.graph.as_graph_def(), ".", "frozen.pb", as_text=False)
    record("frozen.pb", {"image:0": IMAGES}, expected)
    model.export("saved_model", verbose=False)
    model.save("classifier.h5")
    for name in ("saved_model", "classifier.h5"):
        record(name, {"image": IMAGES}, expected)
    write_tflite("float.tflite", function, [IMAGES])
    write_tflite("float16.tflite", function, [IMAGES], weights=tf.float16)
    write_tflite("int8.tflite", function, [IMAGES], tf.int8)
    write_tflite("uint8_batch1.tflite", traced(model, 1), [IMAGES], tf.uint8)

    model = decoder()
    model.save("decoder.keras")
    record("decoder.keras", {"image": both[0], "other": both[1]}, model(both))
    write_tflite("decoder_float.tflite", traced(model), both)
    write_tflite("decoder_int8.tflite", traced(model), both, tf.float32)

    spec = tf.TensorSpec((None, 16, 16, 3))
    for name, body in {"odds": odds_and_ends, "unsupported": lambda x: tf.where(x > -99)}.items():
        function = tf.function(body, autograph=False).get_concrete_function(spec)
        write_tflite(f"{name}.tflite", function, [IMAGES])


if __name__ == "__main__":
    main()
