"""The elementwise ops that have no settings, and that Relax and Relay name alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..ir.functions import COMPARISONS, FUNCTIONS
from ..ir.op_graph import Op
from .arithmetic import Power
from .elementwise import Truncate
from .functions import Function, Negative, Square
from .logic import Bitwise, Classify, Compare, Not, Where

_GATES = ("and", "or", "xor")

ELEMENTWISE: dict[str, Callable[[], Op]] = {
    **{name: partial(Function, name) for name in FUNCTIONS},
    **{name: partial(Compare, name) for name in (*COMPARISONS, "greater", "greater_equal")},
    **{name: partial(Classify, name) for name in ("isnan", "isinf", "isfinite")},
    **{f"bitwise_{gate}": partial(Bitwise, f"bitwise_{gate}") for gate in _GATES},
    **{f"logical_{gate}": partial(Bitwise, f"bitwise_{gate}", True) for gate in _GATES},
    "bitwise_not": partial(Not, False),
    "logical_not": Not,
    "negative": Negative,
    "power": Power,
    "square": Square,
    "trunc": Truncate,
    "where": Where,
}
