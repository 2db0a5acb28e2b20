"""What the table covers."""

import dataclasses

import numpy as np
from harness.checking import sample_images

CALIBRATION_IMAGES = 8
CHECKED_IMAGES = 4


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    title: str
    network: str
    producer: str = "per_channel"
    size: int = 224  # pixels along a side, or tokens

    def checked_samples(self, count: int) -> np.ndarray:
        """Those whose results `produce` saves, over and over."""
        return self.samples(CHECKED_IMAGES)[np.arange(count) % CHECKED_IMAGES]

    def samples(self, count: int) -> np.ndarray:
        if self.network != "bert":
            return sample_images(count, self.size)
        tokens = np.random.default_rng(0).integers(1, 30_000, (count, self.size))
        lengths = self.size - 9 * (np.arange(count) % 8)
        return tokens * (np.arange(self.size) < lengths[:, None])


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
    Row("vit_b", "ViT-B/16", "vit_b", "ours"),
    Row("convnext_t", "ConvNeXt-T", "convnext_t", "ours"),
    Row("swin_t", "Swin-T", "swin_t", "ours"),
    Row("mobilevit_s", "MobileViT-S, 256 px", "mobilevit_s", "ours", 256),
    Row("segformer_b0", "SegFormer-B0, 512 px", "segformer_b0", "ours", 512),
    Row("bert", "BERT-base, 128 tokens", "bert", "ours", 128),
    Row("shufflenet_v2", "ShuffleNetV2 1.0", "shufflenet_v2_x1_0", "ours"),
    Row("srresnet", "SRResNet x4, 128 px", "srresnet", "ours", 128),
    Row("style_transfer", "Style transfer, 256 px", "style_transfer", "ours", 256),
    Row("yolov8n", "YOLOv8n, 640 px", "yolov8n", "ours", 640),
    Row("yolo11n", "YOLO11n, 640 px", "yolo11n", "ours", 640),
]
