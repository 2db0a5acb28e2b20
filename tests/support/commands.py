"""The command line, and small float networks for it to work on."""

import numpy as np
import onnx
from onnx import helper

from tvm_cudnn_int8.cli import main

from .models import onnx_model, small_resnet


def command_runner(capsys):
    """Runs a command in this process, and returns its output, or its errors if it must fail."""

    def run(command, status=0):
        capsys.readouterr()
        actual = main(command.split() if isinstance(command, str) else command)
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run


def resnet_with_a_declined_op(batch="batch"):
    """small_resnet, and then an asinh named "last"."""
    model = small_resnet(batch, softmax=True)
    model.graph.node[-1].op_type = "Asinh"
    return model


class FloatNet:
    """Builds a float ONNX model from "image" [n, 3, size, size]. A tensor has its node's name."""

    def __init__(self, size=32):
        self.size, self.nodes, self.constants = size, [], {}
        self.random = np.random.default_rng(0)

    def constant(self, values, dtype=np.float32):
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def op(self, op, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, name, x, channels, filters, size=1, gains=1, **attributes):
        shape = filters, channels // attributes.get("group", 1), size, size
        gains = np.broadcast_to(gains, filters)
        weights = self.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        bias = self.random.normal(0, 0.1, filters) * gains
        parameters = self.constant(weights * gains[:, None, None, None]), self.constant(bias)
        return self.op("Conv", name, x, *parameters, pads=[size // 2] * 4, **attributes)

    def silu(self, name, x):
        return self.op("Mul", name, x, self.op("Sigmoid", f"{name}.gate", x))

    def model(self, *outputs):
        inputs = {"image": ["n", 3, self.size, self.size]}
        model = onnx_model(self.nodes, inputs, dict.fromkeys(outputs), self.constants)
        return onnx.shape_inference.infer_shapes(model)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
