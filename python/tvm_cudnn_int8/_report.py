"""What was offloaded, what was not, and why."""

from __future__ import annotations

import dataclasses
from typing import Any


class DeclinedWarning(UserWarning):
    """A quantized convolution will be slow: it was left to TVM, or has to run in float."""


@dataclasses.dataclass(frozen=True)
class Declined:
    name: str
    op: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Report:
    """`regions` counts the offloaded subgraphs; `declined` lists the ops that TVM compiles."""

    convs_total: int = 0
    convs_offloaded: int = 0
    regions: int = 0
    declined: tuple[Declined, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {**fields, "declined": list(fields["declined"])}

    def __str__(self) -> str:
        regions = f"{self.regions} region{'' if self.regions == 1 else 's'}"
        lines = [
            f"{self.convs_offloaded} of {self.convs_total} convolutions offloaded, in {regions}."
        ]
        by_reason: dict[tuple[str, str], list[str]] = {}
        for node in self.declined:
            by_reason.setdefault((node.op, node.reason), []).append(node.name)
        lines.append("Left to TVM:" if by_reason else "Nothing is left to TVM.")
        for (op, reason), names in by_reason.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  {op} ({', '.join(names[:3])}{more}): {reason}")
        return "\n".join(lines)


def report_from_dict(fields: dict[str, Any]) -> Report:
    return Report(**{**fields, "declined": tuple(Declined(**node) for node in fields["declined"])})
