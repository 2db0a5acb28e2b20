"""The peer to beat: torchvision's ResNet50 in float16, with every fusion that cuDNN offers."""

import copy
from collections.abc import Callable

import torch
import torchvision
from torch.nn.utils.fusion import fuse_conv_bn_eval


def _folded(conv: torch.nn.Conv2d, norm: torch.nn.BatchNorm2d) -> torch.nn.Conv2d:
    return fuse_conv_bn_eval(conv, norm).to("cuda", torch.half, memory_format=torch.channels_last)


def _geometry(conv: torch.nn.Conv2d) -> tuple:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def _conv_relu(conv: torch.nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *_geometry(conv))


class _Bottleneck:
    def __init__(self, block: torchvision.models.resnet.Bottleneck):
        self.first = _folded(block.conv1, block.bn1)
        self.second = _folded(block.conv2, block.bn2)
        self.last = _folded(block.conv3, block.bn3)
        self.shortcut = _folded(*block.downsample) if block.downsample else None
        if self.shortcut:
            self.last.bias += self.shortcut.bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        skip = x
        if self.shortcut:
            skip = torch.conv2d(x, self.shortcut.weight, None, *_geometry(self.shortcut))
        y = _conv_relu(self.second, _conv_relu(self.first, x))
        last = self.last
        return torch.cudnn_convolution_add_relu(
            y, last.weight, skip, 1, last.bias, *_geometry(last)
        )


@torch.no_grad()
def fused_fp16(network: torchvision.models.ResNet) -> Callable[[torch.Tensor], torch.Tensor]:
    """From float32 NCHW images on the device. It leaves `network` as it is."""
    torch.backends.cudnn.benchmark = True
    stem = _folded(network.conv1, network.bn1)
    stages = network.layer1, network.layer2, network.layer3, network.layer4
    blocks = [_Bottleneck(block) for stage in stages for block in stage]
    head = copy.deepcopy(network.fc).to("cuda", torch.half)

    def forward(images: torch.Tensor) -> torch.Tensor:
        x = images.to(torch.half, memory_format=torch.channels_last)
        x = network.maxpool(_conv_relu(stem, x))
        for block in blocks:
            x = block(x)
        return head(x.mean((2, 3)))

    return forward
