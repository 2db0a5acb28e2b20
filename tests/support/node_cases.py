"""ONNX's own node tests, from the installed package, as models that we can compile."""

import functools
import re
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx.compose
from onnx import numpy_helper


class Case(NamedTuple):
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float

    def with_initializers(self):
        """Every operand but the first is a constant, as exporters write most ops."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for value, array in zip(model.graph.input[1:], self.inputs[1:], strict=True):
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        del model.graph.input[1:]
        return self._replace(model=model, inputs=self.inputs[:1])

    def check(self, compiled):
        results = compiled(*self.inputs)
        results = [results] if len(self.outputs) == 1 else results
        for actual, expected in zip(results, self.outputs, strict=True):
            self._check_one(actual, expected)

    def _check_one(self, actual, expected):
        if isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                self._check_one(*pair)
            return
        assert isinstance(actual, np.ndarray), type(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            # ONNX's own runner gives bfloat16 this much.
            rtol = max(self.rtol, 2**-6) if expected.dtype.name == "bfloat16" else self.rtol
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, self.atol)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


@functools.cache
def node_cases():
    """By name. Those that end in "/constants" have initializers in place of later inputs."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some overflow on purpose
        tests = collect_testcases(None)
    cases = {}
    for test in tests:
        if "_expanded" in test.name:
            continue  # the same test, with the op's definition in its place
        name = test.name.removeprefix("test_")
        inputs, outputs = ([_array(value) for value in part] for part in test.data_sets[0])
        case = cases[name] = Case(test.model, inputs, outputs, test.rtol, test.atol)
        if inputs[1:] and all(isinstance(value, np.ndarray) for value in inputs[1:]):
            cases[f"{name}/constants"] = case.with_initializers()
    return cases


def opsets_of(case):
    return tuple((entry.domain, entry.version) for entry in case.model.opset_import)


def side_by_side(cases, most=40):
    """Models that each hold many cases of one opset, since every run of NVRTC takes a second."""
    by_opset = {}
    for name, case in cases.items():
        prefix = re.sub(r"\W", "_", name) + "__"
        by_opset.setdefault(opsets_of(case), []).append(onnx.compose.add_prefix(case.model, prefix))
    for models in by_opset.values():
        for start in range(0, len(models), most):
            whole, *others = models[start : start + most]
            for other in others:
                whole.graph.MergeFrom(other.graph)
            yield whole
