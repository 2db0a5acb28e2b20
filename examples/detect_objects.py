"""Finds the objects in a photo with a pretrained detector, and writes the picture with its boxes.

    pip install '.[torch]' transformers timm
    python examples/detect_objects.py street.jpg boxes.jpg --calibration photos/

The detector is DETR, unless --model names another of its kind in Transformers, or an ONNX file that
Ultralytics exported with nms=True. The compiled model takes pixels and gives the final boxes.
"""

import argparse
import ast
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image, ImageColor, ImageDraw, ImageOps

import tvm_cudnn_int8 as ci8


class Detector(NamedTuple):
    """It gives rows of left, top, right and bottom in its input's pixels, a score and a class."""

    network: object
    names: dict[int, str]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    example: object = None


def from_transformers(name: str, size: int, threshold: float) -> Detector:
    import torch
    import transformers

    class WithBoxes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detr = transformers.AutoModelForObjectDetection.from_pretrained(name)

        def forward(self, image):
            found = self.detr(image)
            scores, classes = found.logits.softmax(-1)[..., :-1].max(-1)  # the last is "no object"
            centers, sides = (size * found.pred_boxes).split(2, -1)
            corners = centers - sides / 2, centers + sides / 2
            rows = torch.cat([*corners, scores[..., None], classes[..., None].float()], -1)
            return rows[scores > threshold]

    network, example = WithBoxes().eval(), torch.zeros(1, 3, size, size)
    names = network.detr.config.id2label
    return Detector(network, names, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), example)


def from_ultralytics(path: str) -> Detector:
    network = onnx.load(path)
    notes = {entry.key: entry.value for entry in network.metadata_props}
    return Detector(network, ast.literal_eval(notes.get("names", "{}")), (0,), (1,))


def build(detector: Detector, calibration: Path | None, device: str | None) -> ci8.Model:
    network, example = detector.network, detector.example
    photos = {"mean": detector.mean, "std": detector.std}
    if calibration:
        network = ci8.quantize(
            network, calibration, example_inputs=example, resize="stretch", **photos
        )
        example = None
    return ci8.compile(network, example_inputs=example, pixels="nhwc", device=device, **photos)


def draw(photo: Image.Image, box: list[float], label: str, kind: int) -> None:
    pen, unit = ImageDraw.Draw(photo), max(1, max(photo.size) // 320)
    colour = ImageColor.getrgb(f"hsv({kind * 137 % 360}, 90%, 75%)")
    pen.rectangle(box, outline=colour, width=unit)
    corner = max(box[0], 0) + unit, max(box[1], 0)
    pen.rectangle(pen.textbbox(corner, label, font_size=8 * unit), fill=colour)
    pen.text(corner, label, fill="white", font_size=8 * unit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", type=Path)
    parser.add_argument("picture", type=Path, help="where to write the photo with its boxes")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--calibration", type=Path, help="photos, for int8; else it runs in float")
    parser.add_argument("--size", type=int, default=640, help="of the input, where that is open")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score to draw")
    parser.add_argument("--device", help="cuda, cuda:N, or cpu for the reference executor")
    arguments = parser.parse_args()

    photo = ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB")
    if arguments.model.endswith(".onnx"):
        detector = from_ultralytics(arguments.model)
    else:
        detector = from_transformers(arguments.model, arguments.size, arguments.threshold)
    model = build(detector, arguments.calibration, arguments.device)
    if model.outputs[0].shape[-1] != 6:
        parser.error("the model does not give final boxes: export it with nms=True")

    height, width = (
        n if isinstance(n, int) else arguments.size for n in model.inputs[0].shape[1:3]
    )
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))
    rows = model(pixels[None]).reshape(-1, 6)
    scale = np.tile([photo.width / width, photo.height / height], 2)
    for *corners, score, kind in rows[rows[:, 4] > arguments.threshold]:
        box = (scale * corners).round().tolist()
        label = f"{detector.names.get(int(kind), int(kind))} {score:.2f}"
        print(label, "at", *map(int, box))
        draw(photo, box, label, int(kind))
    photo.save(arguments.picture)


if __name__ == "__main__":
    main()
