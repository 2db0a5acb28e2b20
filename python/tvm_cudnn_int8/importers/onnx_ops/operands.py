"""What converters share: reading a node's operands, and emitting small computations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from ...relax.block_graph import describe

# Those that a node leaves out are None.
Inputs = list[Any]
Attributes = dict[str, Any]
# None leaves the node to TVM, with any change that was made to its inputs and attributes.
Converter = Callable[[Inputs, Attributes], Any]
NEVER_FUSED = {"op_pattern": 8}  # a kernel's attribute


def opset_of(attrs: Attributes) -> int:
    return attrs["tvm_custom"]["opset"]


def output_count(attrs: Attributes) -> int:
    return attrs["tvm_custom"]["num_outputs"]


def constant(expr: relax.Expr | None) -> np.ndarray | None:
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return np.array(expr.value)
    if isinstance(expr, relax.ShapeExpr) and all(isinstance(s, tirx.IntImm) for s in expr.values):
        return np.array([int(size) for size in expr.values], np.int64)
    return expr.value.numpy() if isinstance(expr, tvm.ir.GenericConst) else None


def are_known(*exprs: relax.Expr | None) -> bool:
    return all(expr is None or isinstance(expr, tvm.ir.GenericConst) for expr in exprs)


def setting(expr: relax.Expr, what: str) -> np.ndarray:
    """An operand that decides what is compiled."""
    array = constant(expr)
    if array is None:
        raise ValueError(f"its {what} must be constant, not given at run time")
    return array


def dtype_of(expr: relax.Expr) -> str:
    return str(expr.ty.dtype)


def is_float(expr: relax.Expr) -> bool:
    return "float" in dtype_of(expr)


def literal(values: Any, dtype: str | None = None) -> relax.Expr:
    """`relax.const` alone would narrow 64 bits to 32."""
    array = np.asarray(values, dtype)
    return relax.const(array, array.dtype.name)


def like(expr: relax.Expr, number: float) -> relax.Expr:
    return relax.const(number, dtype_of(expr))


def typed(expr: relax.Expr) -> relax.Expr:
    """Whose shape and type can be read."""
    return relax.BlockBuilder.current().normalize(expr)


def emit(expr: relax.Expr) -> relax.Expr:
    """As a variable, unless it is one already or a constant."""
    is_plain = isinstance(expr, relax.Var | tvm.ir.GenericConst)
    return expr if is_plain else relax.BlockBuilder.current().emit(expr)


def has_shape(expr: Any) -> bool:
    ty = getattr(expr, "ty", None)
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)


def cast(expr: relax.Expr, dtype: str) -> relax.Expr:
    expr = typed(expr)
    if dtype_of(expr) == dtype:
        return expr
    if isinstance(expr, tvm.ir.GenericConst):
        return relax.const(expr.value.numpy().astype(dtype), dtype)
    return typed(relax.op.astype(expr, dtype))


def as_tensor(expr: Any) -> Any:
    """TVM holds sizes as shapes and scalars, which few ops take."""
    is_scalar = tvm.ir.is_prim_expr(expr)
    if not is_scalar and not isinstance(getattr(expr, "ty", None), relax.ShapeType):
        return expr
    dtype = str(expr.ty) if is_scalar else "int64"
    if (array := constant(expr)) is not None:
        return relax.const(array.astype(dtype), dtype)
    if not is_scalar:
        return relax.BlockBuilder.current().emit(relax.op.shape_to_tensor(expr))
    return compute("size", (), lambda size: size, expr)


def sizes_of(expr: relax.Expr) -> list[Any]:
    """Each is an int, or an expression if only a call tells it."""
    expr = typed(expr)
    if not isinstance(expr.ty.shape, relax.ShapeExpr):
        raise ValueError("the shape of its input is not known")
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in expr.ty.shape.values]


def spatial_sizes(expr: relax.Expr) -> np.ndarray | None:
    sizes = (describe(expr).shape or ())[2:]
    return np.array(sizes) if sizes and all(isinstance(size, int) for size in sizes) else None


def new_size() -> tirx.Var:
    """For a `match_cast` to define."""
    return tirx.Var(relax.BlockBuilder.current().get_unique_name("size"), "int64")


def run_time_sizes(sizes: relax.Expr) -> list[Any]:
    """The elements of a vector, as expressions that a shape can hold."""
    if isinstance(sizes, relax.ShapeExpr):
        return [int(size) if isinstance(size, tirx.IntImm) else size for size in sizes.values]
    if (array := constant(sizes)) is not None:
        return array.ravel().astype(np.int64).tolist()
    builder, (count,) = relax.BlockBuilder.current(), sizes_of(sizes)
    if not isinstance(count, int):
        raise ValueError("the rank of its result is not known")
    shape = builder.emit(relax.op.tensor_to_shape(cast(sizes, "int64")))
    names = [new_size() for _ in range(count)]
    builder.match_cast(shape, relax.ShapeType(names))
    return names


def size_tensor(size: Any, dtype: str = "int64") -> relax.Expr:
    """A tensor with no axes that holds a size, in ops that the compiler folds into a formula."""
    if not isinstance(size, tvm.ir.Expr):
        return literal(size, dtype)
    return typed(relax.op.reshape(cast(relax.op.arange(size, size + 1, 1, "int64"), dtype), []))


def open_slice(data: relax.Expr, cuts: Sequence[tuple[int, Any, Any, int]]) -> relax.Expr:
    """Each cut is an axis, a start that lies in it, a count, and a positive step."""
    bounds = [(axis, first, first + count * step, step) for axis, first, count, step in cuts]
    return typed(relax.op.strided_slice(data, *map(list, zip(*bounds, strict=True)), True))


def compute(
    name: str, shape: Sequence[Any], element: Callable[..., Any], *arguments: Any
) -> relax.Expr:
    """A kernel that sets each element to `element(*arguments, *index)`.

    Tensors and open sizes must reach `element` as arguments, since a kernel has its own of each.
    """

    def kernel(shape: Sequence[Any], *given: Any) -> te.Tensor:
        return te.compute(shape, lambda *index: element(*given, *index), name=name)

    builder = relax.BlockBuilder.current()
    return builder.emit_te(kernel, list(shape), *arguments, primfunc_name_hint=name)


def call_kernel(
    name: str, kernel: tirx.PrimFunc, operands: Inputs, shape: Sequence[Any], dtype: str
) -> relax.Expr:
    function = relax.BlockBuilder.current().add_func(kernel, name)
    return emit(relax.call_tir(function, list(operands), relax.TensorType(shape, dtype)))


def elementwise(name: str, element: Callable[..., Any], *tensors: relax.Expr) -> relax.Expr:
    """A kernel that applies `element` to tensors of one shape."""

    def kernel(*placeholders: te.Tensor) -> te.Tensor:
        shape = placeholders[0].shape
        return te.compute(shape, lambda *at: element(*(p(*at) for p in placeholders)), name=name)

    builder = relax.BlockBuilder.current()
    return builder.emit_te(kernel, *map(typed, tensors), primfunc_name_hint=name)


def by_tvm(op: str) -> Converter:
    """TVM's own converter, for one of ours to build on."""

    def convert(inputs: Inputs, attrs: Attributes) -> Any:
        count = max((index + 1 for index, x in enumerate(inputs) if x is not None), default=0)
        stock = onnx_frontend._get_convert_map()[op].get_converter(opset_of(attrs))
        given = onnx_frontend.onnx_input(inputs[:count])
        result = stock(relax.BlockBuilder.current(), given, attrs, [{}, {}])
        return typed(result) if isinstance(result, relax.Expr) else result

    return convert


def in_float32(convert: Converter) -> Converter:
    """For an op that would overflow in 16 bits, or that TVM has only for wider floats."""

    def widened(inputs: Inputs, attrs: Attributes) -> Any:
        dtype = dtype_of(inputs[0])
        if dtype not in ("float16", "bfloat16"):
            return convert(inputs, attrs)
        wide = [cast(x, "float32") if x is not None and is_float(x) else x for x in inputs]
        result = convert(wide, attrs)
        if isinstance(result, list):
            return [cast(result[0], dtype), *result[1:]]
        return cast(result, dtype)

    return widened
