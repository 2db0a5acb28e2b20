"""Puts together the layers that Keras and TFLite's converter take apart."""

from __future__ import annotations

import dataclasses

import numpy as np
import tflite

from .schema import Graph, Operator, Tensor

Producers = dict[Tensor, Operator]


def _chain(last: Operator, producers: Producers, *kinds: tuple[str, ...]) -> list[Operator]:
    """The ops that lead to `last` through their first inputs, if they are of these kinds."""
    chain = [last]
    while len(chain) < len(kinds) and chain[0].inputs and chain[0].inputs[0] in producers:
        chain.insert(0, producers[chain[0].inputs[0]])
    matches = sum(op.kind in allowed for op, allowed in zip(chain, kinds, strict=False))
    return chain if matches == len(kinds) else []


def _dilated_convolution(last: Operator, producers: Producers) -> Operator | None:
    kinds = ("SPACE_TO_BATCH_ND",), ("CONV_2D", "DEPTHWISE_CONV_2D"), ("BATCH_TO_SPACE_ND",)
    if not (chain := _chain(last, producers, *kinds)):
        return None
    spread, conv, _ = chain
    block, pads, same_block, crops = (t.data for t in (*spread.inputs[1:], *last.inputs[1:]))
    if any(array is None for array in (block, pads, same_block, crops)) or block.shape != (2,):
        return None
    fields = "StrideH", "StrideW", "DilationHFactor", "DilationWFactor"
    if any(getattr(conv.options, field)() != 1 for field in fields) or (pads < crops).any():
        return None
    if conv.options.Padding() != tflite.Padding.VALID or not np.array_equal(block, same_block):
        return None
    return dataclasses.replace(
        conv,
        inputs=[spread.inputs[0], *conv.inputs[1:]],
        outputs=last.outputs,
        window={"dilations": block.tolist(), "pads": (pads - crops).T.ravel().tolist()},
    )


def _upsampling(last: Operator, producers: Producers) -> Operator | None:
    """UpSampling2D repeats the rows and then the columns, each by way of a fifth axis."""
    if not (chain := _chain(last, producers, ("EXPAND_DIMS", "RESHAPE"), ("TILE",), ("RESHAPE",))):
        return None
    source, widened, tiled = (op.inputs[0] for op in chain)
    if (source.rank, tiled.rank) != (4, 5) or min(source.signature[1:]) < 0:
        return None
    (n, h, w, c), (_, _, a, b, _) = source.shape, tiled.shape
    if (widened.shape, tiled.shape, last.outputs[0].shape) not in (
        ([n, h, 1, w, c], [n, h, a, w, c], [n, h * a, w, c]),
        ([n, h, w, 1, c], [n, h, w, b, c], [n, h, w * b, c]),
    ):
        return None
    if source in producers and producers[source].kind == "UPSAMPLING":
        source = producers[source].inputs[0]
    size = np.array(last.outputs[0].shape[1:3])
    sizes = Tensor("size", "int64", [2], [2], np.zeros(0), np.zeros(0), 0, size)
    return Operator("UPSAMPLING", [source, sizes], last.outputs, None)


def _needed(operators: list[Operator], outputs: list[Tensor]) -> list[Operator]:
    wanted, kept = set(outputs), []
    for operator in reversed(operators):
        if wanted.intersection(operator.outputs):
            wanted.update(operator.inputs)
            kept.append(operator)
    return kept[::-1]


def rejoin(graph: Graph) -> list[Operator]:
    producers: Producers = {}
    operators = []
    for op in graph.operators:
        operators.append(_dilated_convolution(op, producers) or _upsampling(op, producers) or op)
        producers |= dict.fromkeys(op.outputs, operators[-1])
    return _needed(operators, graph.outputs)
