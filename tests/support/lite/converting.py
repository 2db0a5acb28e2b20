"""TensorFlow's converter, called as Keras users call it."""

import keras
import numpy as np
import tensorflow as tf

from . import keras_models
from .interpreting import unpacked


def samples(model, seed):
    random = np.random.default_rng(seed)
    draw = {"int32": lambda size: random.integers(0, 40, size), "float32": random.standard_normal}
    shapes = {x.name: (2, *(size or 10 for size in x.shape[1:])) for x in model.inputs}
    return {x.name: draw[x.dtype](shapes[x.name]).astype(x.dtype) for x in model.inputs}


def convert(model, form, *optimizations):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = list(optimizations)
    if form == "flex":
        converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    elif form != "float":
        converter.optimizations.append(tf.lite.Optimize.DEFAULT)
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form == "int8":
        converter.representative_dataset = lambda: (samples(model, seed) for seed in range(4))
    return converter.convert()


def converted_family(family, form):
    """The file's content, and inputs for it by name."""
    model = keras_models.build(family)
    return convert(model, form), samples(model, 0)


def pruned(form):
    """Dense layers and a convolution with most blocks of weights 0, which are stored as sparse."""
    keras.utils.set_random_seed(0)
    image = keras.Input((4, 4, 16), name="image")
    flat = keras.layers.Flatten()(keras.layers.Conv2D(16, 1)(image))
    model, random = keras.Model(image, keras.layers.Dense(8)(flat)), np.random.default_rng(0)
    kernel, matrix = (weights for weights in model.weights if weights.name == "kernel")
    kernel.assign(kernel * (random.random(kernel.shape) < 0.2))
    matrix.assign(matrix * np.repeat(random.random((16, 8)) < 0.2, 16, 0))
    content = convert(model, form, tf.lite.Optimize.EXPERIMENTAL_SPARSITY)
    tensors = unpacked(content).subgraphs[0].tensors
    assert any(t.sparsity and t.sparsity.blockMap is not None for t in tensors)
    return content, list(samples(model, 0).values())
