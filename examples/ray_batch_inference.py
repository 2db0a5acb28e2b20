"""Classifies a folder of photos with Ray Data, with one actor for each GPU of the cluster.

    python examples/ray_batch_inference.py resnet50.so photos/ classes/ [--device cpu]

It writes CSV files of `path`, `class` and `score`. On more than one machine, set RAY_ADDRESS, and
keep both folders where every machine sees them.
"""

import argparse
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import ray
from PIL import Image, ImageOps

import tvm_cudnn_int8 as ci8

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def decode(file: dict, size: int) -> list[dict]:
    """A row for a photo, and none for any other file."""
    try:
        photo = ImageOps.exif_transpose(Image.open(io.BytesIO(file["bytes"])))
        if photo.mode.startswith("I;16"):  # converting would clip them
            photo = Image.fromarray(np.uint8(np.asarray(photo) >> 8))
        if photo.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, so it is unclear which value is white")
        photo = photo.convert("RGB")
    except Exception as error:  # each of Pillow's decoders fails in its own way
        print(f"Skipped {file['path']}: {error}", file=sys.stderr)
        return []
    border = 0 if photo.size == (size, size) else 1 / 16
    pixels = np.float32(ImageOps.fit(photo, (size, size), bleed=border)) / 255
    return [{"path": file["path"], "image": ((pixels - MEAN) / STD).transpose(2, 0, 1)}]


class Classifier:
    def __init__(self, pickled_model: ray.ObjectRef, batch_size: int):
        # Ray shows each actor its own GPU as cuda:0.
        self.model = pickle.loads(ray.get(pickled_model))
        self.batch_size = batch_size

    def __call__(self, batch: dict) -> dict:
        # A short batch is filled up, which spares tuning for its size.
        images = np.resize(batch["image"], (self.batch_size, *batch["image"].shape[1:]))
        scores = self.model(images)[: len(batch["path"])]
        return {"path": batch["path"], "class": scores.argmax(1), "score": scores.max(1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a quantized model, or a compiled library")
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="the side of the model's input")
    arguments = parser.parse_args()

    # This process needs no GPU.
    open_model = ci8.load if arguments.model.suffix == ".so" else ci8.compile
    model = open_model(arguments.model, device=arguments.device)

    ray.init()
    on_gpus = arguments.device == "cuda"
    actors = int(ray.cluster_resources().get("GPU", 0)) if on_gpus else 1
    if actors == 0:
        parser.error("the cluster has no GPU: pass --device cpu for the reference executor")

    files = ray.data.read_binary_files(str(arguments.photos.resolve()), include_paths=True)
    files.flat_map(decode, fn_kwargs={"size": arguments.size}).map_batches(
        Classifier,
        fn_constructor_args=(ray.put(pickle.dumps(model)), arguments.batch_size),
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=int(on_gpus),
        num_cpus=0,  # leaves the cores to decoding
    ).write_csv(str(arguments.output.resolve()))
    print(f"Wrote {arguments.output}.")


if __name__ == "__main__":
    main()
