"""In a model with float16 scales, rounds to float16 only what is stored so.

    conv [scale, round to float16, bias, round to float16, relu, round to float16, scale, round]
    conv [scale and bias, round]

Such a model cannot both multiply in int8 and keep each of those roundings, and they cost more than
the rest of the epilogue.
"""

from __future__ import annotations

from ..ir.functions import JUMPING
from ..ir.layers import LayerGraph
from ..ir.steps import CombineStep, Function, RoundAway, RoundFloat16, Step, Truncate


def _jumps(step: Step) -> bool:
    if isinstance(step, CombineStep):
        return step.operator.name in JUMPING
    return step.name in JUMPING if isinstance(step, Function) else step in (Truncate(), RoundAway())


def skip_float16_roundings(graph: LayerGraph) -> None:
    if not graph.has_float16_scales:
        return
    # x * 0.1 == 0.3 may hold in float16 alone.
    touchy = {
        t for layer in graph.layers if any(map(_jumps, layer.epilogue)) for t in layer.reads()
    }
    for layer in graph.layers:
        if layer.output not in touchy:
            layer.epilogue = [step for step in layer.epilogue if step != RoundFloat16()]
