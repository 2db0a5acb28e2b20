"""Leaves to onnxruntime, on the host, a node that we cannot convert.

The node becomes a small ONNX model, a part, which the library carries. Only tensors go in and out,
so a part also has the nodes that make the sequences which it reads.

    s = SequenceEmpty()    t = Loop(count, s)    y = ConcatFromSequence(t)
    y = run_in_onnxruntime(all three nodes, count)
"""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tvm import relax

from .._data.onnx_parts import all_nodes, names_read
from .._runtime.onnxruntime_calls import RUN_PART, open_part
from .loop_shapes import Shape, settle_shapes, shape_of
from .onnx_ops.open_shapes import checked_shape
from .onnx_ops.operands import as_tensor, constant, dtype_of, new_size, sizes_of

# The newest that every onnxruntime which we allow can read.
_IR_VERSION, _OPSET = 10, 21
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {
    **{f"tensor({name})": name for name in ("bool", "float16", *_INTEGERS)},
    **{"tensor(float)": "float32", "tensor(double)": "float64"},
}
# The float inputs of each. In float32, onnxruntime is off by more than the standard's tests allow.
_TRANSFORMS = {"DFT": (0,), "STFT": (0, 2)}
# onnxruntime has no result for these over an empty set of bools.
_EXTREMES = ("ReduceMax", "ReduceMin")


class Unheld(str):
    """Stands for a result that cannot leave its part. The text is its type."""


def _least_opset(part: onnx.ModelProto, opset: int) -> int:
    """The same ops in an older opset, since onnxruntime refuses one that is newer than itself."""
    standard = {node.op_type for node in all_nodes(part) if not node.domain}
    versions = (onnx.defs.get_schema(op, opset).since_version for op in standard)
    # Opset 22 only adds bfloat16, and onnxruntime has not caught up with it for every op.
    return max([min(opset, _OPSET), *(version for version in versions if version != 22)])


def run_alone(node: onnx.NodeProto, feeds: Mapping[str, np.ndarray], opset: int) -> list[Any]:
    graph = onnx.GraphProto(name="alone", node=[node])
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in feeds.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    model = onnx.ModelProto(ir_version=_IR_VERSION, graph=graph)
    model.opset_import.add(version=_least_opset(model, opset))
    return open_part(model.SerializeToString()).run(None, {})


def _widen_last_node(graph: onnx.GraphProto, inputs: Collection[int], element: int) -> None:
    """Makes it work in another type. Its result has that of its first input."""
    node, make = graph.node.pop(), helper.make_node
    signal, result = node.input[0], node.output[0]
    for index, name in enumerate(node.input):
        if name and index in inputs:
            node.input[index] = wide = f"{result}::{index}"
            graph.node.append(make("Cast", [name], [wide], to=element))
    node.output[0] = f"{result}::wide"
    graph.node.extend([node, make("CastLike", [node.output[0], signal], [result])])


class _Part:
    def __init__(
        self,
        node: onnx.NodeProto,
        values: Mapping[str, Any],
        makers: Mapping[str, onnx.NodeProto],
        opsets: Mapping[str, int],
    ) -> None:
        self.model = onnx.ModelProto(ir_version=_IR_VERSION, graph=onnx.GraphProto(name="part"))
        self.arguments: list[relax.Expr] = []
        self.open_sizes: dict[str, Any] = {}
        self._known: set[str] = set()
        self._add_node(node, values, makers)
        if node.op_type in _TRANSFORMS and not node.domain:
            _widen_last_node(self.model.graph, _TRANSFORMS[node.op_type], onnx.TensorProto.DOUBLE)
        elif node.op_type in _EXTREMES and dtype_of(as_tensor(values[node.input[0]])) == "bool":
            _widen_last_node(self.model.graph, (0,), onnx.TensorProto.UINT8)
        for domain in sorted({"", *(node.domain for node in all_nodes(self.model))}):
            version = opsets.get(domain, 1)
            version = version if domain else _least_opset(self.model, version)
            self.model.opset_import.add(domain=domain, version=version)

    def _add_node(
        self, node: onnx.NodeProto, values: Mapping[str, Any], makers: Mapping[str, onnx.NodeProto]
    ) -> None:
        for name in names_read(node):
            if name in self._known:
                continue
            value = as_tensor(values[name])
            if isinstance(getattr(value, "ty", None), relax.TensorType):
                self._add_tensor(name, value)
            else:
                self._add_node(makers[name], values, makers)
                self.model.graph.node[-1].name = ""  # it may not be unique
        self.model.graph.node.append(node)
        # One of its tensors may have come in already.
        outputs = [f"{name}::again" if name in self._known else name for name in node.output]
        self.model.graph.node[-1].output[:] = outputs
        self._known.update(filter(None, node.output))

    def _add_tensor(self, name: str, tensor: relax.Expr) -> None:
        self._known.add(name)
        if (array := constant(tensor)) is not None:
            self.model.graph.initializer.append(numpy_helper.from_array(array, name))
            return
        if dtype_of(tensor) not in _DTYPES.values():
            raise ValueError(f"onnxruntime takes no {dtype_of(tensor)}")
        shape = None
        if isinstance(tensor.ty.shape, relax.ShapeExpr):
            sizes = sizes_of(tensor)
            shape = [size if isinstance(size, int) else f"open {size}" for size in sizes]
            self.open_sizes |= {
                a: b for a, b in zip(shape, sizes, strict=True) if isinstance(a, str)
            }
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(tensor)))
        self.model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        self.arguments.append(tensor)

    def giving(self, outputs: Collection[str]) -> bytes:
        del self.model.graph.output[:]
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return self.model.SerializeToString()

    def shapes(self, session: Any) -> dict[str, Shape]:
        """onnxruntime knows its own ops too, but does not tell a scalar from an unknown rank."""
        shapes: dict[str, Shape] = {one.name: one.shape or None for one in session.get_outputs()}
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            graph = onnx.shape_inference.infer_shapes(self.model).graph
            shapes |= {v.name: [] for v in (*graph.value_info, *graph.output) if shape_of(v) == []}
            if self.model.graph.node[-1].op_type == "Loop":
                shapes |= settle_shapes(self.model)
        return shapes

    def try_out(self, session: Any) -> None:
        """Raises if the node is invalid, as far as a run on ones can show that."""
        feeds = {}
        for value, tensor in zip(self.model.graph.input, self.arguments, strict=True):
            shape, dtype = shape_of(value), dtype_of(tensor)
            may_be_setting = dtype in ("bool", "int32", "int64")
            if may_be_setting or shape is None or not all(isinstance(s, int) for s in shape[1:]):
                return
            feeds[value.name] = np.ones([s if isinstance(s, int) else 1 for s in shape], dtype)
        session.run(None, feeds)


def _shaped(tensor: relax.Expr, shape: Shape, open_sizes: Mapping[str, Any]) -> relax.Expr:
    """Each call checks the sizes that were foreseen, and reads the others."""
    if shape is None:
        return tensor
    builder = relax.BlockBuilder.current()
    read = [size if isinstance(size, int) else new_size() for size in shape]
    tensor = builder.match_cast(tensor, relax.TensorType(read, dtype_of(tensor)))
    if open_sizes.keys().isdisjoint(shape):
        return tensor
    sizes = [open_sizes.get(str(name), size) for name, size in zip(shape, read, strict=True)]
    return checked_shape(tensor, sizes)


class HostNodes:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._unranked: set[relax.Expr] = set()
        self.makers: dict[str, onnx.NodeProto] = {}

    def must_read(self, value: Any) -> bool:
        """Whether it is a result from the host that TVM's ops cannot take."""
        return isinstance(value, Unheld) or (
            isinstance(value, relax.Var) and value in self._unranked
        )

    def convert(
        self, node: onnx.NodeProto, values: Mapping[str, Any], is_suspect: bool
    ) -> dict[str, Any]:
        """Gives its results by name. Raises if onnxruntime cannot run it either."""
        part = _Part(node, values, self.makers, self._opsets)
        session = open_part(part.giving([*filter(None, node.output)]))
        if is_suspect and all(one.op_type not in ("If", "Loop") for one in all_nodes(part.model)):
            part.try_out(session)
        types = {output.name: output.type for output in session.get_outputs()}
        results: dict[str, Any] = {name: Unheld(kind) for name, kind in types.items()}
        dtypes = {name: _DTYPES[kind] for name, kind in types.items() if kind in _DTYPES}
        if not dtypes:
            return results
        shapes, builder = part.shapes(session), relax.BlockBuilder.current()
        ranks = {name: -1 if shape is None else len(shape) for name, shape in shapes.items()}
        fields = [relax.TensorType(None, dtype, ndim=ranks[name]) for name, dtype in dtypes.items()]
        encoded = base64.b64encode(part.giving(dtypes)).decode()
        call = relax.op.call_pure_packed(
            RUN_PART, node.op_type, encoded, *part.arguments, ty_args=[relax.TupleType(fields)]
        )
        tensors = builder.emit(call)
        for index, name in enumerate(dtypes):
            tensor = builder.emit(relax.TupleGetItem(tensors, index))
            results[name] = _shaped(tensor, shapes[name], part.open_sizes)
            if shapes[name] is None:
                self._unranked.add(tensor)
        return results
