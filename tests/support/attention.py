"""One attention layer, written by hand, and its float64 evaluation."""

from dataclasses import dataclass

import numpy as np

from tvm_cudnn_int8.graph.ir.factoring import as_view
from tvm_cudnn_int8.graph.ir.layers import Attention
from tvm_cudnn_int8.graph.ir.places import Places
from tvm_cudnn_int8.graph.ir.steps import Affine, Round
from tvm_cudnn_int8.graph.ir.tensors import Tensor

from .programs import Layers, places_in

LOWEST = np.finfo(np.float32).min
STEP = 0.03  # of an int8 result


def view_of(tensor, places, *quantization):
    return as_view(tensor, Places.from_flat(places, tensor), *quantization)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_within_bound(actual, expected, largest_value, step=0):
    """The contract: a thousandth of the largest value, before the result's own rounding."""
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    error = np.nan_to_num(np.abs(actual - expected))
    assert error.max() <= 1e-3 * largest_value + step / 2


def random_operand(rng, shape, dtype, zero_point=0):
    """Stored values, and the scale that gives them a deviation of about one."""
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype), 1.0
    limits = np.iinfo(dtype)
    stored = np.rint(rng.normal(zero_point, 45, shape)).clip(limits.min, limits.max)
    return stored.astype(dtype), 1 / 45


@dataclass
class Case:
    heads: int
    queries: int
    keys: int
    depth: int
    width: int = 0  # or the depth
    dtypes: tuple = ("int8",) * 3
    zero_points: tuple = (0, 0, 0)
    biases: tuple = ()
    windows: int = 1  # whose pixels are shuffled
    rolled: bool = False  # so that some windows wrap around
    transposed: bool = False  # tokens lie along the channels
    sharpness: float = 1.0
    result: str = "int8"

    def build(self, batch):
        self.rng, self.layers, self.batch = np.random.default_rng(0), Layers(), batch
        self.groups, self.width = self.windows * self.heads, self.width or self.depth
        self.scale = self.sharpness / self.depth**0.5
        shapes = [(self.queries, self.depth), (self.keys, self.depth), (self.keys, self.width)]
        operands = map(self._operand, shapes, self.dtypes, self.zero_points)
        views, self.readers = zip(*operands, *map(self._bias, self.biases), strict=True)
        output = Tensor(self.result, 1, *self._stored_shape(self.queries, self.width))
        self.places = self._places(output, self.queries, self.width)
        steps = [Affine(1 / STEP), Round(-128, 127)] if self.result == "int8" else []
        op = Attention(views, view_of(output, self.places), self.scale)
        self.layers.output(self.layers.add(op, output, steps))
        return self.layers

    def check(self, backend, batch=2):
        (stored,) = self.build(batch).run(backend)
        query, key, value, *biases = (read() for read in self.readers)
        with np.errstate(invalid="ignore"):
            expected = softmax(sum(biases, self.scale * query @ key.swapaxes(-1, -2))) @ value
        actual, step = stored.reshape(batch, -1)[:, self.places].astype(np.float64), 0
        if self.result == "int8":
            actual, expected, step = actual * STEP, expected.clip(-128 * STEP, 127 * STEP), STEP
        assert_within_bound(actual, expected, np.abs(value).max(), step)

    def _stored_shape(self, tokens, size):
        return (self.windows * tokens, self.heads * size)[:: -1 if self.transposed else 1]

    def _places(self, tensor, tokens, size):
        places = places_in(tensor).T if self.transposed else places_in(tensor)
        places = np.roll(places, 5 * self.rolled, 0)
        if self.windows > 1:
            order = np.random.default_rng(1).permutation(tokens)
            places = places[(np.arange(self.windows)[:, None] + order * self.windows).ravel()]
        places = places.reshape(self.windows, tokens, self.heads, size)
        return places.swapaxes(1, 2).reshape(self.groups, tokens, size)

    def _viewed(self, tensor, array, places, zero_point=0, scale=1.0):
        def read():
            return (array.reshape(len(array), -1)[:, places] - np.float64(zero_point)) * scale

        return view_of(tensor, places, zero_point, scale), read

    def _operand(self, shape, dtype, zero_point):
        stored_shape = self.batch, *self._stored_shape(*shape)
        array, scale = random_operand(self.rng, stored_shape, dtype, zero_point)
        tensor = self.layers.input(array)
        return self._viewed(tensor, array, self._places(tensor, *shape), zero_point, scale)

    def _bias(self, kind):
        """A kind is "constant" or "input", then "head", "window" or "key", then any masking."""
        source, varies, *masking = kind.split()
        shape = {
            "head": (1, self.heads, self.queries, self.keys),
            "window": (self.windows, 1, self.queries, self.keys),
            "key": (1, 1, 1, self.keys),
        }[varies]
        images = self.batch if source == "input" else 1
        array = self.rng.normal(size=(images, np.prod(shape[:-1]), self.keys)).astype(np.float32)
        if masking:
            hidden = self.rng.random(array.shape) < 0.3
            hidden[..., : self.keys * 2 // 3] = True  # so the first steps see nothing
            hidden[..., -1] = False
            hidden[-1, -1] = masking != ["partly"]
            array = np.where(hidden, LOWEST if masking == ["lowest"] else -np.inf, 0).astype("f")
        tensor = self.layers.input(array) if source == "input" else self.layers.constant(array[0])
        whole = self.windows, self.heads, self.queries, self.keys
        places = np.broadcast_to(places_in(tensor).reshape(shape), whole)
        return self._viewed(tensor, array, places.reshape(self.groups, *whole[2:]))
