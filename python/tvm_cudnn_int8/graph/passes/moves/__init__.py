"""Rewrites that make moves vanish, or leave them where they copy the fewest bytes."""

from __future__ import annotations

from ...ir.layers import LayerGraph, Move, ViewOp
from ..attempt import attempt
from ..drop_copies import drop_copies
from ..drop_unused import drop_unused
from ..fuse import fuse_pointwise
from .absorb import absorb_into_views
from .channels import fold_into_readers, fold_into_writers, join_in_place
from .compose import compose_moves
from .narrow import narrow_moves
from .pairs import join_pairs
from .reorder import reorder_pixels
from .resolve import resolve_moves
from .siblings import drop_repeats, merge_projections

__all__ = ["remove_moves", "resolve_moves"]

_REWRITES = [
    compose_moves,
    narrow_moves,
    compose_moves,
    absorb_into_views,
    reorder_pixels,
    drop_repeats,
    compose_moves,
]
_LAST_REWRITES = [
    join_pairs,
    fold_into_writers,
    join_in_place,
    compose_moves,
    fold_into_readers,
    merge_projections,
    absorb_into_views,
]


def remove_moves(graph: LayerGraph) -> None:
    if not any(isinstance(layer.op, Move | ViewOp) for layer in graph.layers):
        return
    # What one round removes lets layers fuse, which gives the next round more to find.
    for rewrite in (*_REWRITES, *_REWRITES, *_LAST_REWRITES):
        for tidy in (drop_unused, fuse_pointwise, drop_copies):
            tidy(graph)
        attempt(rewrite, graph)
    drop_unused(graph)
