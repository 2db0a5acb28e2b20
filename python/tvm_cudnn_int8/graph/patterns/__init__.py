"""Recognizes what exporters spell as several ops, such as a norm, and lowers it as one.

Each op of such a form is claimed and lowered by itself too, so a pattern only ever adds speed. It
is asked before a node is lowered. If it answers, the layers that then have no reader are dropped.
"""

from __future__ import annotations

from collections.abc import Callable

from ..builder import Builder, Stored
from ..ir.op_graph import Node
from .attention import attention, scaled_operand
from .norms import distributed_norm, norm
from .pixels import normalized_pixels
from .reductions import infinite_extreme, sum_of_squares
from .signs import signed_concatenation

PATTERNS: list[Callable[[Node, Builder], Stored | None]] = [
    norm,
    distributed_norm,
    sum_of_squares,
    infinite_extreme,
    attention,
    scaled_operand,
    signed_concatenation,
    normalized_pixels,
]
