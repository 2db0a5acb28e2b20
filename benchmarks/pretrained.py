"""Writes a pretrained classifier from Hugging Face as a float ONNX model.

python benchmarks/pretrained.py microsoft/resnet-50|timm/resnet18.a1_in1k OUT.onnx
"""

import argparse

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tvm_cudnn_int8._tools.resnet50 import build_resnet50, checkpoint_parameters


def build_resnet18(checkpoint) -> onnx.ModelProto:
    nodes = []

    def node(op, name, inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(x, name, norm, stride):
        pads = [checkpoint[f"{name}.weight"].shape[-1] // 2] * 4
        x = node("Conv", name, [x, f"{name}.weight"], strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", norm, [x, *(f"{norm}.{part}" for part in parts)])

    def relu(x):
        return node("Relu", f"{x}.relu", [x])

    x = relu(conv("images", "conv1", "bn1", 2))
    x = node("MaxPool", "pool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in checkpoint else 1
        skip = x if stride == 1 else conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = relu(conv(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = relu(node("Add", block, [conv(x, f"{block}.conv2", f"{block}.bn2", 1), skip]))
    x = node("Flatten", "features", [node("GlobalAveragePool", "mean", [x])])
    node("Gemm", "logits", [x, "fc.weight", "fc.bias"], transB=1)

    used = {name for one in nodes for name in one.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(checkpoint[name], name) for name in sorted(used & {*checkpoint})],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


BUILDERS = {
    "microsoft/resnet-50": lambda checkpoint: build_resnet50(checkpoint_parameters(checkpoint)),
    "timm/resnet18.a1_in1k": build_resnet18,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BUILDERS)
    parser.add_argument("output")
    arguments = parser.parse_args()
    checkpoint = load_file(hf_hub_download(arguments.name, "model.safetensors"))
    onnx.save(BUILDERS[arguments.name](checkpoint), arguments.output)


if __name__ == "__main__":
    main()
