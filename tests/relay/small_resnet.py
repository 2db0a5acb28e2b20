"""A TensorFlow ResNet with every kind of layer that ResNet50 has, and 8 convolutions."""

import keras
import numpy as np
from keras import layers

SHAPE = [1, 32, 32, 3]


def _conv(x, filters, size, stride=1, padding="same", relu=True):
    x = layers.BatchNormalization()(layers.Conv2D(filters, size, stride, padding)(x))
    return layers.ReLU()(x) if relu else x


def _bottleneck(x, skip, stride):
    x = _conv(_conv(_conv(x, 8, 1, stride), 8, 3), 32, 1, relu=False)
    return layers.ReLU()(x + skip)


def build():
    keras.utils.set_random_seed(0)
    image = keras.Input(SHAPE[1:])
    x = _conv(layers.ZeroPadding2D(3)(image), 16, 7, 2, "valid")
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    x = _bottleneck(x, _conv(x, 32, 1, 2, relu=False), 2)
    x = _bottleneck(x, x, 1)
    x = layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x))
    model = keras.Model(image, x)
    # Keras starts with zero biases and batch norms that do nothing, which would hide mistakes.
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.8, 2, weight.shape))
        elif weight.name != "kernel":
            weight.assign(rng.normal(0, 0.2, weight.shape))
    return model
