"""Finds the node that TVM fails on after the import, by compiling ever shorter parts of a model."""

from __future__ import annotations

import bisect
import json
import warnings
from collections.abc import Sequence

import tvm
from tvm import relax

from ..relax.partition import NAMES_ATTRIBUTE
from .refusals import plain_text


class Uncompilable(ValueError):
    node = ""


def _beginning(mod: tvm.IRModule, bindings: Sequence[relax.Binding]) -> tvm.IRModule:
    """Whatever these bindings leave unread is returned, so that all of them are compiled."""
    main = mod["main"]
    read = {var for binding in bindings for var in relax.analysis.free_vars(binding.value)}
    ends = relax.Tuple([binding.var for binding in bindings if binding.var not in read])
    result = relax.Var("ends", ends.ty)
    *earlier, last = main.body.blocks
    block = type(last)([*bindings, relax.VarBinding(result, ends)])
    body = relax.BlockBuilder().normalize(relax.SeqExpr([*earlier, block], result))
    part = mod.clone()
    part["main"] = relax.Function(main.params, body, None, main.is_pure, main.attrs)
    return relax.transform.DeadCodeElimination()(part)


def _culprit(mod: tvm.IRModule, target: tvm.target.Target) -> str | None:
    """None if no node is to blame, as when a compiler is missing."""
    names = json.loads(dict(mod.attrs or {}).get(NAMES_ATTRIBUTE, "{}")).get("nodes")
    if not names or not mod["main"].body.blocks:
        return None
    bindings = list(mod["main"].body.blocks[-1].bindings)  # a check of open sizes may come first

    def fails(count: int) -> bool:
        try:
            tvm.compile(_beginning(mod, bindings[:count]), target)
        except Exception:
            return True
        return False

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        count = bisect.bisect_left(range(len(bindings)), True, key=fails)
    if not count:
        return None
    # Of a node's bindings, at least the last has its name.
    later = (names.get(binding.var.name) for binding in bindings[count - 1 :])
    return next(filter(None, later), None)


def compile_naming_failures(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    try:
        return tvm.compile(mod, target)
    except (MemoryError, OSError, Warning):
        raise
    except Exception as error:
        if (name := _culprit(mod, target)) is None:
            raise
        cause = plain_text(error) or "it has no kernel for these types"
        failure = Uncompilable(f"TVM cannot compile node {name!r}: {cause}")
        failure.node = name
        raise failure from error
