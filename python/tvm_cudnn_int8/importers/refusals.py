"""One line that names the node and the cause, for whatever stops an import."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import onnx

# None of these changes what inference computes.
_IDLE_ATTRIBUTES = {
    *("broadcast", "consumed_inputs", "is_test", "kernel_shape", "mask_index_type", "momentum"),
    *("round_mode", "saturate", "spatial", "stash_type", "tvm_custom"),
}


class Refusal(ValueError):
    """Names its node already."""


class TrainingMode(ValueError):
    """onnxruntime would run the node, but nobody means it to."""

    def __init__(self, cause: str = "it is in training mode") -> None:
        super().__init__(f"{cause}: export the model for inference")


def refusal(node: onnx.NodeProto, cause: str) -> Refusal:
    name = node.name or "".join(node.output[:1])
    op = f"{node.domain}::{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type
    return Refusal(f"cannot import node {name!r} ({op}): {cause}")


def plain_text(error: Exception) -> str:
    """In one short line, without the parts of TVM's messages that speak of its own source."""
    text = re.sub(r"# Metadata omitted.*|Check failed: .*?(is false|\) ):", "", str(error))
    text = re.sub(r"^In ir\.Op\(.*\), (?=the )", "", text, flags=re.DOTALL)
    text = re.sub(r'ir\.Op\(.*?name="(.*?)".*', r"\1", text)
    return textwrap.shorten(text, 240, placeholder=" ...")


def cause_of(error: Exception, inputs: Iterable[Any] = ()) -> str:
    """A ValueError is written for users. For any other, the operands may tell them more."""
    text = plain_text(error)
    if isinstance(error, ValueError | NotImplementedError) and text:
        return text
    operands = ", ".join(str(x.ty).removeprefix("R.") for x in inputs if hasattr(x, "ty"))
    detail = f"it lacks the attribute {text}" if isinstance(error, KeyError) else text
    form = f"with the operands {operands}" if operands else "in this form"
    return " ".join(f"TVM does not take it {form}{': ' * bool(detail)}{detail}".split())


class WatchedAttributes(dict[str, Any]):
    """Notes which are read, since TVM passes over an attribute that is newer than it is."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__(attributes)
        self.unread = attributes.keys() - _IDLE_ATTRIBUTES

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return super().get(name, default)

    def require_all_read(self, op: str, opset: int) -> None:
        """One that has its default value, or that the standard does not know, may stay unread."""
        if not self.unread or not onnx.defs.has(op):
            return
        try:
            known = onnx.defs.get_schema(op, opset).attributes
        except onnx.defs.SchemaError:
            return
        for name in sorted(self.unread & self.keys() & known.keys()):
            default = known[name].default_value
            if not default.type or self[name] != onnx.helper.get_attribute_value(default):
                raise ValueError(f"its attribute {name} is not supported")
