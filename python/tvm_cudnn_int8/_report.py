"""What was offloaded, what was not, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from ._reasons import Cause

# Both front ends' names for convolutions and matrix products begin like these.
_PRODUCT_OPS = (
    *("conv", "qnn.conv", "matmul", "batch_matmul", "qnn.batch_matmul", "dense", "qnn.dense"),
    *("einsum", "attention"),
)
# The first release saved no causes. These two of its reasons are those of nearly every node.
_CAUSES_IN_FIRST_RELEASE = {
    "the engine has no such op": Cause.OP,
    "it is not connected to a convolution or dense layer": Cause.ISOLATED,
}


class DeclinedWarning(UserWarning):
    """A quantized convolution will be slow: it was left to TVM, or has to run in float."""


@dataclasses.dataclass(frozen=True)
class Declined:
    name: str
    op: str
    reason: str
    cause: Cause = dataclasses.field(default=Cause.UNRECORDED, compare=False, repr=False)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


@dataclasses.dataclass(frozen=True)
class Report:
    """`regions` counts the offloaded subgraphs; `declined` lists the ops that TVM compiles.

    `int8_products` and `float_products` count the offloaded convolutions and matrix products by
    what they really multiply. They are None if an old Relay library does not tell.
    """

    convs_total: int = 0
    convs_offloaded: int = 0
    regions: int = 0
    declined: tuple[Declined, ...] = ()
    # Not compared, so that a report still equals one that is made of the four fields above.
    int8_products: int | None = dataclasses.field(default=None, compare=False)
    float_products: int | None = dataclasses.field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        declined = [{**vars(node), "cause": node.cause.value} for node in self.declined]
        return {**vars(self), "declined": declined}

    def __str__(self) -> str:
        lines = [summary(self), "Left to TVM:" if self.declined else "Nothing is left to TVM."]
        for node, names in group_declined(self):
            lines.append(f"  {node.op} ({first_few(names)}): {node.reason}")
        return "\n".join(lines)


def _headline(report: Report) -> str:
    left = f"Left to TVM: {counted(len(report.declined), 'op')}"
    if products := sum(node.op.startswith(_PRODUCT_OPS) for node in report.declined):
        left += f", with {products} more of the convolutions and products"
    if report.int8_products is None:
        return f"This library does not record what multiplies in int8. {left}."
    return (
        f"Convolutions and products: {report.int8_products} in int8, "
        f"{report.float_products} in float. {left}."
    )


def summary(report: Report) -> str:
    return (
        f"{_headline(report)}\n{report.convs_offloaded} of {report.convs_total} convolutions "
        f"offloaded, in {counted(report.regions, 'region')}."
    )


def group_declined(report: Report) -> list[tuple[Declined, list[str]]]:
    """For each op and reason, its first node and the names of all."""
    groups: dict[tuple[str, str], list[Declined]] = {}
    for node in report.declined:
        groups.setdefault((node.op, node.reason), []).append(node)
    return [(nodes[0], [*dict.fromkeys(n.name for n in nodes)]) for nodes in groups.values()]


def with_products(report: Report, operand_types: Iterable[str]) -> Report:
    """`operand_types` has the input type of each offloaded convolution or product."""
    in_int8 = [dtype in ("int8", "uint8") for dtype in operand_types]
    return dataclasses.replace(
        report, int8_products=in_int8.count(True), float_products=in_int8.count(False)
    )


def report_from_dict(fields: dict[str, Any]) -> Report:
    def declined(name: str, op: str, reason: str, cause: str | None = None) -> Declined:
        unsaved = _CAUSES_IN_FIRST_RELEASE.get(reason, Cause.UNRECORDED)
        return Declined(name, op, reason, next((one for one in Cause if one == cause), unsaved))

    return Report(**{**fields, "declined": tuple(declined(**node) for node in fields["declined"])})
