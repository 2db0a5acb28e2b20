"""Convolutions in numpy, on NCHW in float64, which holds these tests' integer sums exactly."""

import numpy as np


def arranged(array, layout, like):
    """From one order of axes to another."""
    return np.ascontiguousarray(array.transpose([like.index(axis) for axis in layout]))


def conv2d(x, w, strides=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), padding[0::2], padding[1::2]])
    extent = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, extent, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 1), np.split(w.astype(np.float64), groups), strict=True)
    return np.concatenate([np.einsum("nchwyx,ocyx->nohw", *p, optimize=True) for p in pairs], 1)


def conv2d_transpose(x, w, strides, padding, output_padding=(0, 0), groups=1):
    """The weights are IOHW."""
    batch, _, height, width = x.shape
    spans = (height - 1) * strides[0] + 1, (width - 1) * strides[1] + 1
    sizes = [spans[i] + w.shape[2 + i] - 1 + output_padding[i] for i in (0, 1)]
    parts = []
    for inputs, weights in zip(np.split(x, groups, 1), np.split(w, groups), strict=True):
        full = np.zeros((batch, w.shape[1], *sizes))
        for y, x_ in np.ndindex(w.shape[2:]):
            products = np.einsum("nchw,co->nohw", inputs, weights[:, :, y, x_], dtype=np.float64)
            full[:, :, y : y + spans[0] : strides[0], x_ : x_ + spans[1] : strides[1]] += products
        parts.append(
            full[:, :, padding[0] : sizes[0] - padding[2], padding[1] : sizes[1] - padding[3]]
        )
    return np.concatenate(parts, 1)


def assert_sums(actual, exact, magnitudes, terms):
    """Integers are exact, or wrap. A float32 sum of n terms errs by at most n roundings."""
    if actual.dtype.kind == "i":
        np.testing.assert_array_equal(actual, exact.astype(np.int64).astype(actual.dtype))
        return
    stored = np.finfo(actual.dtype)
    bound = (
        terms * 2.0**-24 * magnitudes + stored.eps / 2 * np.abs(exact) + stored.smallest_subnormal
    )
    assert actual.shape == exact.shape
    assert (np.abs(actual - exact) <= bound).all()
