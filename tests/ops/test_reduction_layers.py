"""The layers that reduce and normalize, at each shape that their kernels treat differently."""

import numpy as np
import pytest

from support.norms import assert_normalized
from support.programs import Layers, places_in
from support.running import assert_meets_contract, backends
from tvm_cudnn_int8.graph.ir.layers import Normalize, Reduce, Softmax
from tvm_cudnn_int8.graph.ir.steps import Affine, Round
from tvm_cudnn_int8.graph.ir.tensors import Tensor
from tvm_cudnn_int8.graph.ir.views import view_of

RANDOM = np.random.default_rng(0)
on_gpu = backends("cuda")

# The type, pixels, channels, groups, whether over pixels, and whether centered.
NORMS = {
    "short rows": ("float16", 51, 32, 1, False, True),
    "three packs": ("float16", 37, 768, 1, False, True),
    "ragged rows": ("float32", 9, 77, 1, False, True),
    "a block a row": ("float32", 3, 4000, 1, False, True),
    "rms of bytes": ("uint8", 21, 200, 1, False, False),
    "many turns": ("float16", 15001, 48, 3, False, True),
    "turns of a block": ("float16", 401, 2048, 1, False, False),
    "heads": ("float16", 13, 48, 4, False, True),
    "odd groups": ("float32", 7, 21, 3, False, True),
    "past the registers": ("float16", 2, 20001, 1, False, True),
    "instance": ("float16", 4096, 32, 32, True, True),
    "ragged plane": ("float32", 2501, 3, 3, True, True),
    "small plane": ("int8", 49, 80, 80, True, True),
    "groups across tiles": ("float16", 1000, 320, 32, True, True),
    "one group": ("float32", 900, 200, 1, True, False),
}
# The type, the image's shape with the channels last, the axes to reduce, and the kind.
REDUCTIONS = {
    "channel sum": ("float16", (45, 64), (1,), "sum"),
    "classes": ("int8", (300, 21), (1,), "argmax"),
    "one long row": ("float32", (1, 30001), (1,), "argmin"),
    "plane": ("float16", (3000, 96), (0,), "sum_squares"),
    "plane of bytes": ("uint8", (5000, 32), (0,), "argmax"),
    "odd channels": ("float32", (700, 7), (0,), "min"),
    "columns": ("int8", (9, 11, 24), (0,), "max"),
    "rows and channels": ("float32", (5, 6, 3), (0, 2), "sum"),
    "everything": ("uint8", (4000, 48), (0, 1), "sum"),
    "two results": ("float16", (2, 1000), (1,), "max"),
}


def random(dtype, *shape, mean=0):
    if "int" in dtype:
        return RANDOM.integers(0, 256, shape).astype(dtype)
    return (RANDOM.normal(size=shape) + mean + RANDOM.normal(size=shape[-1])).astype(dtype)


def quantization(dtype):
    return (7, 0.5) if "int" in dtype else (0, 1.0)


def norm_layers(name):
    """Gives floats, and bytes after a gain and a bias. Float32 has a mean of 1000."""
    dtype, pixels, channels, groups, over_pixels, centered = NORMS[name]
    zero_point, scale = quantization(dtype)
    layers, x = Layers(), random(dtype, 3, pixels, channels, mean=1000 * (dtype == "float32"))
    source, op = layers.input(x), Normalize(groups, over_pixels, centered, 1e-3, scale, zero_point)
    gain = Affine(*RANDOM.normal(0, 20, (2, channels)))
    layers.output(layers.add(op, source.like("float32"), source=source))
    layers.output(layers.add(op, source.like("int8"), [gain, Round(-128, 127)], source))
    return layers, (x.astype("f8") - zero_point) * scale, gain


def reduction_layers(name, x=None):
    dtype, shape, axes, kind = REDUCTIONS[name]
    layers, x = Layers(), random(dtype, 3, *shape) if x is None else x
    source = layers.input(x.reshape(len(x), -1, shape[-1]))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count = int(np.prod([shape[axis] for axis in kept]))
    places = places_in(source).reshape(shape).transpose(*kept, *axes).reshape(count, -1)
    channels = shape[-1] if len(shape) - 1 in kept else 1
    result = Tensor("int32" if "arg" in kind else "float32", 1, count // channels, channels)
    zero_point, scale = quantization(dtype)
    layers.output(layers.add(Reduce((view_of(source, places, zero_point, scale),), kind), result))
    return layers, (x.reshape(len(x), -1)[:, places].astype("f8") - zero_point) * scale, kind


@on_gpu
@pytest.mark.parametrize("name", NORMS)
def test_norms(backend, name):
    layers, x, gain = norm_layers(name)
    *_, groups, over_pixels, centered = NORMS[name]
    floats, integers = layers.run(backend)
    grouped, axes = x.reshape(*x.shape[:2], groups, -1), (1, 3) if over_pixels else 3
    assert_normalized(floats.reshape(grouped.shape), grouped, axes, 1e-3, centered)
    if abs(x.mean()) < 100:
        assert_meets_contract(
            integers, np.clip(np.rint(floats * gain.scale + gain.bias), -128, 127)
        )
    np.testing.assert_equal(layers.run(backend), [floats, integers])


@on_gpu
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(backend, name):
    layers, terms, kind = reduction_layers(name)
    actual = layers.run(backend)[0].reshape(terms.shape[:2])
    if "sum" in kind:
        terms = terms**2 if kind == "sum_squares" else terms
        assert (np.abs(actual - terms.sum(2)) <= 1e-5 * np.abs(terms).sum(2)).all()
    else:
        np.testing.assert_array_equal(actual, getattr(np, kind)(terms, 2))


@on_gpu
@pytest.mark.parametrize("name", ["one long row", "odd channels", "two results"])
def test_extremes_of_nan_and_infinity(backend, name):
    dtype, shape, _, kind = REDUCTIONS[name]
    x = random(dtype, 3, *shape)
    x[0], x[1] = -np.inf, np.inf
    x[2].flat[[500, 1700]] = np.nan
    layers, terms, kind = reduction_layers(name, x)
    actual = layers.run(backend)[0].reshape(terms.shape[:2])
    np.testing.assert_array_equal(actual, getattr(np, kind)(terms, 2))


def softmax_layers(dtype, channels):
    layers, x = Layers(), random(dtype, 2, 35, channels)
    source, (_, scale) = layers.input(x), quantization(dtype)
    layers.output(layers.add(Softmax(scale / 4), source.like("float32"), source=source))
    return layers, np.exp(x.astype("f8") * scale / 4)


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "channels"), [("int8", 16), ("float16", 197), ("float32", 1000), ("float32", 40003)]
)
def test_softmax(backend, dtype, channels):
    layers, powers = softmax_layers(dtype, channels)
    np.testing.assert_allclose(layers.run(backend)[0], powers / powers.sum(2, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    "architecture", [75, *(pytest.param(a, marks=pytest.mark.slow) for a in (80, 86, 90))]
)
def test_kernels_compile(architecture):
    programs = [
        *(norm_layers(name) for name in ("ragged rows", "groups across tiles")),
        *(reduction_layers(name) for name in ("one long row", "columns")),
        softmax_layers("float32", 40003),
    ]
    kernels = [kernel for layers, *_ in programs for kernel in layers.compile_kernels(architecture)]
    assert {"normalize", "reduce", "softmax"} <= {kernel["tactic"] for kernel in kernels}
