"""Rewrites of a layer graph. Each keeps the roundings that the contract names, and adds none."""

from __future__ import annotations

from ..ir.layers import LayerGraph
from .attempt import attempt
from .distribute import distribute_over_joins
from .drop_copies import drop_copies
from .drop_unused import drop_unused
from .fold_padding import fold_padding
from .fold_zero_points import fold_zero_points
from .fuse import fuse_pointwise
from .hoist import hoist_over_gathers
from .merge_normalization import merge_normalization
from .moves import remove_moves, resolve_moves
from .pack_patches import pack_patches
from .place_slices import place_slices
from .simplify import finish_epilogues, simplify_epilogues
from .sink_shortcuts import sink_shortcuts
from .skip_float16 import skip_float16_roundings
from .tabulate import tabulate

_FUSIONS = [
    skip_float16_roundings,
    remove_moves,
    resolve_moves,
    fuse_pointwise,
    drop_copies,
    fold_padding,
    drop_unused,
    fuse_pointwise,
    drop_copies,
    distribute_over_joins,
    hoist_over_gathers,
    pack_patches,
    sink_shortcuts,
]


def optimize(graph: LayerGraph, fusion: bool) -> None:
    fusions = _FUSIONS if fusion else [resolve_moves]
    for rewrite in (drop_unused, simplify_epilogues, *fusions):
        attempt(rewrite, graph)
    for rewrite in (
        place_slices,
        finish_epilogues,
        merge_normalization,
        fold_zero_points,
        tabulate,
    ):
        rewrite(graph)
