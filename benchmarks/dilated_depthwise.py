"""Times a dilated depthwise convolution beside PyTorch's in fp16. Needs a GPU and PyTorch.

One such layer takes less time than a call, so each side runs a chain of them as a CUDA graph.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from resnet50 import time_rows, vm_call

import tvm_cudnn_int8 as ci8

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.net import Net

LAYERS = 50
CHANNELS = 64
SHAPE = 1, CHANNELS, 28, 28
SETTINGS = {"groups": CHANNELS, "padding": 2, "dilation": 2}


def our_chain() -> tuple[ci8.Model, Net]:
    net = Net()
    x = net.quantized_input(*SHAPE)
    for _ in range(LAYERS):
        x = net.round_trip(net.conv_layer(x, CHANNELS, (3, 3), **SETTINGS))
    model = ci8.compile(net.module(x))
    if model.report.declined:
        sys.exit(str(model.report))
    return model, net


def fp16_chain(layout: torch.memory_format) -> Callable[[], object]:
    """It leaves out the bias, which would cost PyTorch a second kernel."""
    torch.backends.cudnn.benchmark = True
    first, *filters = (
        (torch.randn(shape) / 3).to("cuda", torch.half, memory_format=layout)
        for shape in [SHAPE, *[(CHANNELS, 1, 3, 3)] * LAYERS]
    )

    def forward() -> None:
        x = first
        for weights in filters:
            x = torch.conv2d(x, weights, **SETTINGS)

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return lambda keep_alive=forward: graph.replay()


def main() -> None:
    model, net = our_chain()
    calls = {
        "Ours, int8": vm_call(model._runnable, net.arrays[0]),
        "fp16, channels last": fp16_chain(torch.channels_last),
        "fp16, channels first": fp16_chain(torch.contiguous_format),
    }
    for row, milliseconds in time_rows(calls).items():
        print(f"{row}: {milliseconds * 1e3 / LAYERS:.2f} us a layer")


if __name__ == "__main__":
    main()
