"""Times a dilated depthwise convolution beside PyTorch's in fp16. Needs a GPU and PyTorch.

One such layer takes less time than a call, so each side runs a chain of them as a CUDA graph.
"""

import sys
from pathlib import Path

import torch
from harness.contestants import called, replayed
from harness.timing import Contestant, take_turns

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
    with ci8.options(tuning="wait"):
        model = ci8.compile(net.module(x))
    if model.report.declined:
        sys.exit(str(model.report))
    return model, net


def fp16_chain(layout: torch.memory_format) -> Contestant:
    """It leaves out the bias, which would cost PyTorch a second kernel."""
    torch.backends.cudnn.benchmark = True
    first, *filters = (
        (torch.randn(shape) / 3).to("cuda", torch.half, memory_format=layout)
        for shape in [SHAPE, *[(CHANNELS, 1, 3, 3)] * LAYERS]
    )

    def forward(x: torch.Tensor) -> torch.Tensor:
        for weights in filters:
            x = torch.conv2d(x, weights, **SETTINGS)
        return x

    return replayed(forward, [first])


def main() -> None:
    model, net = our_chain()
    images = torch.from_numpy(net.arrays[0]).cuda()
    rows = {
        "Ours, int8": called(model, [images], torch.cuda.synchronize),
        "fp16, channels last": fp16_chain(torch.channels_last),
        "fp16, channels first": fp16_chain(torch.contiguous_format),
    }
    for row, milliseconds in take_turns({row: c.milliseconds for row, c in rows.items()}).items():
        print(f"{row}: {milliseconds * 1e3 / LAYERS:.2f} us a layer")


if __name__ == "__main__":
    main()
