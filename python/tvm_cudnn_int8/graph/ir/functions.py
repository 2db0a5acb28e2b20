"""What the functions and operators of steps compute, for the compiler's own evaluations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

_erfc = np.vectorize(math.erfc, [np.float64])

FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "sqrt", "exp", "log")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    "round_even": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, [np.float64]),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# The slightest error in what these read can change their result by a whole unit.
JUMPING = ("sign", "floor", "ceil", "round_even", *COMPARISONS)

OPERATORS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "power")},
    **{name: getattr(np, name) for name in (*COMPARISONS, "bitwise_and", "bitwise_or")},
    "bitwise_xor": np.bitwise_xor,
    "minimum": np.fmin,
    "maximum": np.fmax,
    "replace": lambda a, b: b + np.zeros_like(a),
    "prelu": lambda a, b: np.where(a < 0, a * b, a),
}
