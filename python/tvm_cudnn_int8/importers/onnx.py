"""TVM's ONNX importer, made to keep the names of nodes and to give ops that we can claim."""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections.abc import Collection
from typing import Any

import onnx
import onnx.inliner
import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

from .._data.onnx_file import standard_opset
from .._data.onnx_parts import names_read
from ..relax.partition import NAMES_ATTRIBUTE
from .converters import CONVERTERS
from .counted import CountedSizes
from .counted.counts import Counts
from .function_bodies import expand_function_bodies
from .host_nodes import HostNodes, Unheld
from .onnx_ops.operands import as_tensor, by_tvm, constant
from .qoperator import expand_qoperators
from .refusals import Refusal, TrainingMode, WatchedAttributes, cause_of, refusal
from .same_batch import merge_batches
from .simplify import simplify
from .sizes import OpenSizes
from .tensor_types import check_inputs, rename_tensorrt_ops, widen_narrow_types

_ONE_IMPORT_AT_A_TIME = threading.Lock()  # TVM keeps the current builder in a global
_TVM_OPS = {*_get_convert_map(), "If"}
# These can work on sizes as TVM holds them, which keeps the shapes of their results known.
_TAKE_SIZES = {
    *("Add", "Cast", "CastLike", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Gather"),
    *("Identity", "MaxUnpool", "Mul", "Neg", "Range", "Reshape", "Resize", "Shape", "Slice"),
    *("Split", "Squeeze", "Sub", "TopK", "Trilu", "Unsqueeze", "Where"),
}


def _has_converter(node: onnx.NodeProto) -> bool:
    """In another domain, the same name may mean another op."""
    if node.op_type == "Attention":  # TVM's is onnxruntime's
        return node.domain == "com.microsoft"
    is_known = node.op_type in CONVERTERS or node.op_type in _TVM_OPS
    return is_known and node.domain in ("", "ai.onnx", "com.microsoft")


class _Importer(ONNXGraphImporter):
    def __init__(self, model: onnx.ModelProto, uncompilable: Collection[str]) -> None:
        super().__init__({}, "float32")
        self._dtype: dict[str, str] = {}  # take each input's type from the model
        self.node_of_result: dict[str, str] = {}
        self.name_of_input: dict[str, str] = {}
        counts = Counts()
        self._sizes = OpenSizes(counts.as_tensor)
        self.counted = CountedSizes(model, counts, self._convert_plainly, self._sizes.items)
        self._host = HostNodes(model)
        self._uncompilable = uncompilable
        self._is_speculating = False
        self.has_begun = False

    def _sanitize_name(self, name: str) -> str:
        """An input's variable lends its name to the parameters of CUDA kernels."""
        variable = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while variable in self.name_of_input:
            variable += "_"
        self.name_of_input[variable] = name
        return variable

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """onnxruntime may have them."""

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        if not self.has_begun:
            self.counted.find_batch([self._nodes[one.name] for one in graph.input])
        self.has_begun = True
        read = {name for node in graph.node for name in names_read(node)}
        read |= {output.name for output in graph.output}
        for node in graph.node:
            if unknown := [name for name in names_read(node) if name not in self._nodes]:
                raise refusal(node, f"nothing before it gives its input {unknown[0]!r}")
            results = self._results(node, read)  # a branch replaces `_nodes`
            self._nodes.update(results)
            self._host.makers.update(dict.fromkeys(node.output, node))
        for output in graph.output:
            if output.name not in self._nodes:
                raise ValueError(f"no node gives the model's output {output.name!r}")
            if isinstance(kind := self._nodes[output.name], Unheld):
                cause = f"its result is {kind}, which is not supported as an output"
                raise refusal(self._host.makers[output.name], cause)
            self._nodes[output.name] = as_tensor(self._nodes[output.name])

    def _results(self, node: onnx.NodeProto, read: set[str]) -> dict[str, Any]:
        """From its converter, or else from onnxruntime."""
        if node.name in self._uncompilable:
            with contextlib.suppress(Exception):
                return self._leave_on_host(node, is_suspect=False)
        try:
            return self._converted(node, read)
        except Refusal as refused:
            if self._is_speculating or isinstance(refused.__cause__, TrainingMode):
                raise
            # If a converter failed, the model may be at fault.
            with contextlib.suppress(Exception):  # onnxruntime's errors have no common base
                return self._leave_on_host(node, is_suspect=refused.__cause__ is not None)
            raise

    def _leave_on_host(self, node: onnx.NodeProto, is_suspect: bool) -> dict[str, Any]:
        results = self._host.convert(node, self._nodes, is_suspect)
        return {name: self._bind(result, node.name) for name, result in results.items()}

    def _converted(self, node: onnx.NodeProto, read: set[str]) -> dict[str, Any]:
        if not _has_converter(node):
            raise refusal(node, "the op is not supported, and onnxruntime cannot run it either")
        inputs = [self._nodes[name] if name else None for name in node.input]
        if any(map(self._host.must_read, inputs)):
            raise refusal(node, "its input is not a tensor of a known rank")
        try:
            results = self._convert_node(node, inputs)
        except Refusal:
            raise
        except Exception as error:
            raise refusal(node, cause_of(error, inputs)) from error
        if lacking := read.intersection(filter(None, node.output[len(results) :])):
            raise refusal(node, f"its output {min(lacking)!r} is not supported")
        return dict(zip(node.output, results, strict=False))

    def _convert_node(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        if node.op_type == "If":
            return self._convert_if(node, inputs[0])
        return [self._bind(result, node.name) for result in self.counted.convert(node, inputs)]

    def _convert_plainly(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        if results := self._sizes.convert(node, inputs, self.opset):
            return [self._bind(result, node.name) for result in results]
        if node.op_type not in _TAKE_SIZES:
            return self._convert_op(node, list(map(as_tensor, inputs)))
        try:
            return self._convert_op(node, inputs)
        except Exception:
            tensors = list(map(as_tensor, inputs))
            if all(a is b for a, b in zip(tensors, inputs, strict=True)):
                raise
        return self._convert_op(node, tensors)

    def _convert_op(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        op, operands = node.op_type, [*inputs, *[None] * (5 - len(inputs))]
        # TVM cannot parse an empty list, which means what leaving it out does.
        given = [a for a in node.attribute if onnx.helper.get_attribute_value(a) != []]
        wanted = max((index + 1 for index, name in enumerate(node.output) if name), default=1)
        facts = {"name": node.name, "num_outputs": wanted, "opset": self.opset}
        attrs = WatchedAttributes(self._parse_attr(given) | {"tvm_custom": facts})
        result = CONVERTERS[op](operands, attrs) if op in CONVERTERS else None
        if result is None:
            result = by_tvm(op)(operands, attrs)
            attrs.require_all_read(op, self.opset)
            if isinstance(getattr(result, "ty", None), relax.TupleType) and not _is_sequence(op):
                result = result if isinstance(result, relax.Tuple) else self.bb.emit(result)
                count = 1 if op == "Attention" else len(result.ty.fields)  # the rest are dummies
                result = [result[index] for index in range(count)]
        results = result if isinstance(result, list) else [result]
        return [self._bind(one, node.name) for one in results[: len(node.output)]]

    def _bind(self, result: Any, name: str) -> Any:
        if not isinstance(result, relax.Expr) or tvm.ir.is_prim_expr(result):
            return result
        result = self.bb.normalize(result)
        is_computed = isinstance(result, relax.Call | relax.TupleGetItem)
        if is_computed and isinstance(result.ty, relax.TensorType):
            result = self.bb.emit(result)
        if isinstance(result, relax.Var) and result.name not in self.name_of_input:
            self.node_of_result.setdefault(result.name, name)
        return result

    def _convert_if(self, node: onnx.NodeProto, condition: Any) -> list[Any]:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if (known := constant(condition)) is not None:
            return self._convert_branch(branches["then_branch" if known.item() else "else_branch"])
        condition = self.bb.emit(relax.op.reshape(as_tensor(condition), []))
        # Both branches run, and onnxruntime might fail in the one that the condition guards.
        was_speculating, self._is_speculating = self._is_speculating, True
        try:
            then, otherwise = (
                self._convert_branch(branches[f"{x}_branch"]) for x in ("then", "else")
            )
        finally:
            self._is_speculating = was_speculating
        pairs = zip(then, otherwise, strict=True)
        if not all(isinstance(result, relax.Expr) for result in (*then, *otherwise)):
            raise ValueError("a branch gives an empty optional, which is not supported")
        return [self.bb.emit(relax.If(condition, *pair)) for pair in pairs]

    def _convert_branch(self, graph: onnx.GraphProto) -> list[Any]:
        outer = dict(self._nodes)
        widen_narrow_types(graph)
        try:
            self._parse_graph_initializers(graph)
            self._construct_nodes(graph)
            return [self._nodes[output.name] for output in graph.output]
        finally:
            self._nodes: dict[str, Any] = outer


def _is_sequence(op: str) -> bool:
    """Whether a tuple from it is one value."""
    return op == "Identity" or "Sequence" in op or "Optional" in op


def _node_names(main: relax.Function, node_of_result: dict[str, str]) -> dict[str, str]:
    """A node that became several bindings ends with the one that has its result."""
    names: dict[str, str] = {}
    unnamed: list[str] = []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        variable = binding.var.name
        unnamed.append(variable)
        is_alias = isinstance(binding, relax.VarBinding) and isinstance(binding.value, relax.Var)
        if is_alias and binding.value.name in names:
            names[unnamed.pop()] = names[binding.value.name]
        elif variable in node_of_result:
            names.update(dict.fromkeys(unnamed, node_of_result[variable]))
            unnamed.clear()
    return names


def _import(
    model: onnx.ModelProto, uncompilable: Collection[str]
) -> tuple[_Importer, tvm.IRModule]:
    importer = _Importer(model, uncompilable)
    with _ONE_IMPORT_AT_A_TIME:
        try:
            return importer, importer.from_onnx(model.graph, standard_opset(model))
        except BaseException:
            if importer.has_begun:
                importer.bb._end_block()  # or TVM complains of it on standard error
            raise


def import_onnx(model: onnx.ModelProto, uncompilable: Collection[str] = ()) -> tvm.IRModule:
    """`uncompilable` names nodes that onnxruntime is to run though they have a converter."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    check_inputs(model.graph)
    rename_tensorrt_ops(model.graph)
    expand_qoperators(model.graph, standard_opset(model))
    expand_function_bodies(model, _has_converter)
    simplify(model)
    widen_narrow_types(model.graph)
    importer, mod = _import(model, uncompilable)
    while merge_batches(model.graph, mod):
        importer, mod = _import(model, uncompilable)
    names = {
        "nodes": _node_names(mod["main"], importer.node_of_result),
        "inputs": importer.name_of_input,
        "outputs": [output.name for output in model.graph.output],
    }
    return importer.counted.finish(mod).with_attr(NAMES_ATTRIBUTE, json.dumps(names))
