"""What the table covers, and the images that it uses."""

import dataclasses

import numpy as np

CALIBRATION_IMAGES = 8
CHECKED_IMAGES = 4


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    title: str
    network: str
    producer: str = "per_channel"
    size: int = 224


ROWS = [
    Row("resnet18", "ResNet18", "resnet18"),
    Row("resnet50_symmetric", "ResNet50, symmetric", "resnet50", "symmetric"),
    Row("resnet50_default", "ResNet50, onnxruntime's defaults", "resnet50", "default"),
    Row("resnet50_uint8", "ResNet50, uint8", "resnet50", "uint8"),
    Row("resnet50_qoperator", "ResNet50, QOperator", "resnet50", "qoperator"),
    Row("resnet50_tflite", "ResNet50, TFLite", "resnet50", "tflite"),
    Row("resnet50_pt2e", "ResNet50, PT2E", "resnet50", "pt2e"),
    Row("resnext50", "ResNeXt50 32x4d", "resnext50_32x4d"),
    Row("mobilenet_v2", "MobileNetV2", "mobilenet_v2"),
    Row("mobilenet_v3", "MobileNetV3 Large", "mobilenet_v3_large"),
    Row("efficientnet_b0", "EfficientNet-B0", "efficientnet_b0"),
    Row("densenet121", "DenseNet121", "densenet121"),
    Row("inception_v3", "Inception-v3, 299 px", "inception_v3", size=299),
    Row("unet", "U-Net, 256 px", "unet", size=256),
    Row("yolo", "YOLO-style, 640 px", "yolo", size=640),
    Row("centernet", "CenterNet-style, 512 px", "centernet", size=512),
]


def sample_images(count: int, size: int, seed: int = 0) -> np.ndarray:
    """NCHW patchwork at several scales, in which each image has its own colour."""
    images = np.zeros((count, 3, size, size), np.float32)
    for index, image in enumerate(images):
        random = np.random.default_rng([seed, index])
        for cells, strength in ((1, 1), (3, 0.5), (9, 0.3), (27, 0.2), (size, 0.1)):
            cell = np.arange(size) * cells // size
            patches = strength * random.uniform(-1.2, 1.2, (3, cells, cells))
            image += patches[:, cell][:, :, cell]
    return images
