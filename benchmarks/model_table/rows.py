"""What the table covers."""

import dataclasses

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
