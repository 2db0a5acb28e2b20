"""The contract's bound for a norm."""

import numpy as np


def assert_normalized(actual, x, axes, epsilon, centered=True):
    x = x.astype(np.float64)
    mean = x.mean(axes, keepdims=True) if centered else 0
    spread = np.sqrt(((x - mean) ** 2).mean(axes, keepdims=True) + epsilon)
    expected = (x - mean) / spread
    bound = (1e-5 + 1e-6 * np.abs(mean) / spread) * (1 + np.abs(expected))
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) / bound).max() <= 1
