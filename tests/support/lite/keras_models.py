"""Keras's layers, in families. Each family is one model with an output for each layer."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ACTIVATIONS = """celu elu exponential glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax
    softplus softsign sparse_plus squareplus tanh tanh_shrink""".split()  # noqa: SIM905


def features(*shape, filters=8, batch=None):
    """An input, and a convolution of it: a layer then meets its operand as in a network."""
    given = keras.Input(shape, batch, name=f"input{len(shape) - 1}d")
    conv = getattr(layers, f"Conv{len(shape) - 1}D")
    return given, conv(filters, 1)(given)


def with_tensorflow(function, *tensors):
    class Custom(layers.Layer):
        def call(self, operands):
            return function(*operands)

    return Custom()(list(tensors))


def activations():
    image, x = features(5, 6, 3)
    return [image], {
        **{name: layers.Activation(name)(x) for name in ACTIVATIONS},
        "gelu": layers.Conv2D(8, 1, activation="gelu")(image),
        "gelu_tanh": ops.gelu(layers.Conv2D(8, 1)(image), approximate=True),
        "prelu": layers.PReLU("random_normal")(x),
        "prelu_by_channel": layers.PReLU("random_normal", shared_axes=[1, 2])(x),
        "relu_with_options": layers.ReLU(1.5, 0.1, 0.3)(x),
        "softmax_of_rows": layers.Softmax(1)(x),
    }


def normalizations():
    image, x = features(5, 6, 3)
    return [image], {
        "batch": layers.BatchNormalization(axis=1)(x),
        "group": layers.GroupNormalization(2)(x),
        "instance": layers.GroupNormalization(-1)(x),
        "l2": with_tensorflow(lambda t: tf.math.l2_normalize(t, -1), x),
        "layer": layers.LayerNormalization()(x),
        "layer_of_all": layers.LayerNormalization([1, 2, 3])(x),
        "local_response": with_tensorflow(lambda t: tf.nn.lrn(t, 2, 1.5, 0.3, 0.6), x),
        "normalization": layers.Normalization(mean=range(8), variance=range(1, 9))(x),
        "rescaling": layers.Rescaling(0.5, -1)(x),
        "rms": layers.RMSNormalization()(x),
        "unit": layers.UnitNormalization()(x),
    }


def convolutions():
    (line, a), (image, b) = features(11, 3, filters=32), features(7, 6, 3, filters=32)
    volume, c = features(4, 5, 3, 2)
    return [line, image, volume], {
        "conv1d": layers.Conv1D(16, 3, 2, "same")(a),
        "conv1d_causal": layers.Conv1D(16, 3, padding="causal", dilation_rate=2)(a),
        "conv1d_transposed": layers.Conv1DTranspose(16, 3, 2)(a),
        "depthwise1d": layers.DepthwiseConv1D(3)(a),
        "separable1d": layers.SeparableConv1D(8, 3)(a),
        "conv2d_dilated": layers.Conv2D(8, 3, padding="same", dilation_rate=(2, 3))(b),
        "conv2d_grouped": layers.Conv2D(16, 3, groups=2, use_bias=False)(b),
        "conv2d_transposed": layers.Conv2DTranspose(8, 3, (2, 3), "same", activation="relu")(b),
        "depthwise2d": layers.DepthwiseConv2D(5, 2, "same", depth_multiplier=2)(b),
        "separable2d": layers.SeparableConv2D(40, 3, dilation_rate=2)(b),
        "conv3d": layers.Conv3D(4, 2, (1, 2, 1), "same", activation="relu")(c),
        "conv3d_transposed": layers.Conv3DTranspose(4, 3, (2, 1, 2), "same")(c),
        "dense": layers.Dense(40, "relu")(b),
        "dense_flat": layers.Dense(5, use_bias=False)(layers.Flatten()(b)),
        "einsum_dense": layers.EinsumDense("abc,cde->abde", (11, 4, 10), bias_axes="de")(a),
        "time_distributed": layers.TimeDistributed(layers.Conv1D(16, 3))(b),
    }


def pools():
    (line, a), (image, b), (volume, c) = features(11, 3), features(7, 6, 3), features(4, 4, 6, 2)
    outputs = {}
    for kind in ("Average", "Max"):
        for axes, x in enumerate((a, b, c), 1):
            outputs[f"global_{kind}{axes}"] = getattr(layers, f"Global{kind}Pooling{axes}D")()(x)
        outputs[f"{kind}1"] = getattr(layers, f"{kind}Pooling1D")(3, 2, "same")(a)
        outputs[f"{kind}2"] = getattr(layers, f"{kind}Pooling2D")((3, 2), (2, 1), "same")(b)
    return [line, image, volume], outputs


def reshaping():
    (line, a), (image, b), (volume, c) = features(7, 3), features(5, 6, 3), features(3, 4, 2, 2)
    return [line, image, volume], {
        "center_crop": layers.CenterCrop(3, 4)(b),
        "cropping1d": layers.Cropping1D((1, 2))(a),
        "cropping3d": layers.Cropping3D(((1, 0), (1, 1), (0, 1)))(c),
        "dropout": layers.SpatialDropout2D(0.5)(layers.RandomFlip()(b)) + 1,
        "into_the_batch": ops.reshape(b, (-1, 8)),
        "padding1d": layers.ZeroPadding1D((1, 2))(a),
        "padding3d": layers.ZeroPadding3D(1)(c),
        "patches": ops.image.extract_patches(b, 2),
        "permute": layers.Permute((2, 3, 1))(b),
        "repeat_vector": layers.RepeatVector(3)(a[:, 0]),
        "reshape": layers.Reshape((-1, 4))(b),
        "resizing": layers.Resizing(7, 4)(b),
        "resizing_nearest": layers.Resizing(7, 4, "nearest")(b),
        "symmetric_padding": ops.pad(b, [(0, 0), (2, 3), (0, 2), (0, 0)], "symmetric"),
        "upsampling1d": layers.UpSampling1D(3)(a),
        "upsampling2d": layers.UpSampling2D((2, 3))(b),
        "upsampling2d_bilinear": layers.UpSampling2D(interpolation="bilinear")(b),
        "upsampling3d": layers.UpSampling3D((2, 1, 2))(c),
    }


def merging():
    image, x = features(5, 6, 3)
    y, z = layers.Conv2D(8, 1)(image), layers.Conv2D(8, 1)(image)
    kinds = "Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply"
    return [image], {
        **{kind: getattr(layers, kind)()([x, y, z]) for kind in kinds},
        "add_n": with_tensorflow(lambda *all_three: tf.add_n(all_three), x, y, z),
        "cosine": layers.Dot(1, normalize=True)([x[:, 0, 0], y[:, 1, 2]]),
        "dot": layers.Dot((1, 2))([x[:, 0, :, :6], y[:, :, :, 0]]),
        "subtract": layers.Subtract()([x, y]),
    }


def after_a_class_token(x):
    first = tf.tile(tf.range(32.0)[None, None] / 32, [tf.shape(x)[0], 1, 1])
    return tf.concat([first, x], 1)


def attention():
    tokens = keras.Input((6,), dtype="int32", name="tokens")
    x, y = layers.Embedding(40, 32)(tokens) * 20, layers.Embedding(40, 32, mask_zero=True)(tokens)
    return [tokens], {
        "additive": layers.AdditiveAttention()([x, x]),
        "causal": layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True),
        "class_token": with_tensorflow(after_a_class_token, x),
        "dot_product": layers.Attention(use_scale=True)([x, x]),
        "embedding": x,
        "grouped_query": layers.GroupQueryAttention(8, 4, 2)(x, x),
        "masked": layers.MultiHeadAttention(2, 16)(y, y),
        "masked_mean": layers.GlobalAveragePooling1D()(y),
        "multi_head": layers.MultiHeadAttention(2, 16)(x, x[:, :4]),
        "one_hot": layers.CategoryEncoding(40, "one_hot")(tokens),
    }


def recurrent():
    """The converter needs a fixed batch for these, and crashes if asked to calibrate them."""
    line, x = features(3, 3, filters=16, batch=2)
    _, _, cell = layers.LSTM(4, return_state=True, go_backwards=True)(x)
    return [line], {
        "bidirectional": layers.Bidirectional(layers.GRU(4, return_sequences=True))(x),
        "cell_state": cell,
        "convolutional": layers.ConvLSTM1D(2, 3)(layers.Reshape((3, 4, 4))(x)),
        "gru": layers.GRU(4, reset_after=False)(x),
        "lstm": layers.LSTM(16, return_sequences=True)(x),
        "masked": layers.LSTM(4)(layers.Masking()(line)),
        "simple": layers.SimpleRNN(4)(x),
    }


def unrolled():
    line, x = features(3, 3, filters=32)
    return [line], {
        "gru": layers.GRU(16, unroll=True)(x),
        "lstm": layers.LSTM(16, unroll=True, return_sequences=True)(x),
    }


def decoding():
    """What detectors and pose networks, such as MoveNet, do after their last convolution."""
    image, x = features(5, 6, 3, batch=2)
    best = with_tensorflow(lambda t: tf.argmax(tf.reshape(t, (2, 30, 8)), 1, tf.int32), x)
    row, column = (best - 7) // 6, (best - 7) % 6
    places = ops.stack([best * 0 + np.array([[0], [1]], "i4"), best // 6, best % 6], -1)
    values, indices = ops.top_k(image, 2)
    return [image], {
        "all": ops.all(image > -1, -1),
        "any": ops.any(ops.logical_and(image >= 1, ops.logical_not(image[:, :1] <= 0)), (1, 2)),
        "broadcast": ops.broadcast_to(x[:, :1], (2, 3, 6, 8)),
        "ceil": ops.ceil(image),
        "column": column,
        "discretization": layers.Discretization([-1, 0, 0.5])(image),
        "cumsum": with_tensorflow(lambda t: tf.cumsum(t, 2, exclusive=True, reverse=True), x),
        "flip": ops.flip(x, 2),
        "floor_div": with_tensorflow(lambda t: tf.raw_ops.FloorDiv(x=t, y=0.7), image),
        "floor_mod": image % -0.7,
        "gather_by_batch": with_tensorflow(lambda t, i: tf.gather(t, i % 5, batch_dims=1), x, best),
        "gather_nd": with_tensorflow(tf.gather_nd, x, places),
        "new_axis": x[..., None, 1:5:2],
        "round": ops.round(image),
        "row": row,
        "sign": ops.sign(image),
        "top_indices": indices,
        "top_values": values,
        "variance": ops.var(x, (1, 2)),
        "waves": ops.sin(x) * ops.cos(x),
        "where": ops.where(ops.logical_or(image < 0, ops.equal(image, 1)), 2.0, image),
    }


def mobile():
    """A block of MobileNetV3 and one of EfficientNet, with their squeeze-and-excitation."""

    def normalized(layer, x, activation=None):
        return layers.Activation(activation)(layers.BatchNormalization()(layer(x)))

    image = keras.Input((16, 16, 3), name="image")
    x = normalized(layers.Conv2D(16, 3, 2, "same"), layers.Rescaling(0.5, -0.2)(image), "hard_silu")
    for activation, gating in (("hard_silu", "hard_sigmoid"), ("silu", "sigmoid")):
        y = layers.ZeroPadding2D(2)(normalized(layers.Conv2D(48, 1), x, activation))
        y = normalized(layers.DepthwiseConv2D(5), y, activation)
        gate = layers.Conv2D(8, 1, activation="relu")(ops.mean(y, (1, 2), keepdims=True))
        x += normalized(layers.Conv2D(16, 1), y * layers.Conv2D(48, 1, activation=gating)(gate))
    return [image], {"logits": layers.Dense(10)(layers.GlobalAveragePooling2D()(x))}


def unet():
    image, skip = features(8, 8, 3, filters=16)
    low = layers.UpSampling2D()(layers.Conv2D(16, 3, padding="same")(layers.MaxPool2D()(skip)))
    x = layers.Conv2D(16, 1)(layers.Concatenate()([low, skip]))
    # With no skip to compare it with, the converter loses track of the height.
    x = layers.Conv2D(16, 3, 2, "same")(layers.UpSampling2D((3, 2))(x))
    return [image], {"mask": x}


def any_size():
    """The converter leaves the file to compute its paddings and shapes."""
    image, x = features(None, None, 3)
    x = layers.Conv2D(8, 3, padding="same", dilation_rate=2)(layers.MaxPool2D()(x))
    x = layers.Conv2DTranspose(4, 3, 2, "same")(layers.UpSampling2D()(x))
    return [image], {"mask": layers.Dense(3)(x)}


def stateful():
    line = keras.Input((3, 4), 2)
    return [line], {"lstm": layers.LSTM(4, stateful=True)(line)}


def beyond_the_builtins():
    """These convert only if TensorFlow's own ops are allowed."""
    (line, a), (image, b), (volume, c) = features(4, 3), features(4, 4, 3), features(2, 2, 2, 3)
    return [line, image, volume], {
        "average_pool3d": layers.AveragePooling3D(2)(c),
        "bicubic": layers.UpSampling2D(interpolation="bicubic")(b),
        "max_pool3d": layers.MaxPooling3D(2)(c),
        "roll": ops.roll(a, 1, 1),
    }


def build(family):
    keras.utils.set_random_seed(0)
    model, random = keras.Model(*globals()[family]()), np.random.default_rng(0)
    for weights in model.weights:
        if weights.name in ("gamma", "moving_variance", "scale"):
            weights.assign(random.uniform(0.7, 1.3, weights.shape))
        elif weights.name in ("beta", "bias", "moving_mean"):
            weights.assign(random.uniform(-0.2, 0.2, weights.shape))
    return model
