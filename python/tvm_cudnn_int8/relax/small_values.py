"""Hands to the C library, which CUDA has too, the functions whose small results TVM would lose.

TVM spells them with 1 + x or exp(x) - 1, so that tanh(1e-8) is 0, and with it ELU and SELU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx


def c_call(name: str, *operands: Any) -> Any:
    """Of float32 or float64 operands."""
    dtype = str(operands[0].ty)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def _softplus(x: Any, attrs: Any) -> Any:
    beta, threshold = (tirx.const(float(n), str(x.ty)) for n in (attrs.beta, attrs.threshold))
    return tirx.Select(x * beta > threshold, x, c_call("log1p", tirx.exp(x * beta)) / beta)


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relax.atanh": lambda x, _: c_call("atanh", x),
    "relax.nn.softplus": _softplus,
    "relax.tanh": lambda x, _: c_call("tanh", x),
}


@relax.expr_functor.mutator
class _Legalizer(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
        if name not in _FUNCTIONS or not isinstance(call.args[0].ty.shape, relax.ShapeExpr):
            return call

        def kernel(x: te.Tensor) -> te.Tensor:
            wide = "float64" if x.dtype == "float64" else "float32"
            function = _FUNCTIONS[name]
            return te.compute(
                x.shape, lambda *at: function(x[at].astype(wide), call.attrs).astype(x.dtype)
            )

        return self.builder_.call_te(kernel, call.args[0], primfunc_name_hint=name.split(".")[-1])


def keep_small_values(mod: tvm.IRModule) -> tvm.IRModule:
    """For a module that is partitioned, since the engine could not claim the results."""
    legalizer = _Legalizer(mod)
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
            legalizer.builder_.update_func(name, legalizer.visit_expr(function))
    return legalizer.builder_.get().with_attrs(dict(mod.attrs or {}))
