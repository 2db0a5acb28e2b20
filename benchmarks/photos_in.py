"""Times ResNet50 from numpy arrays to numpy arrays, with floats and with uint8 pixels. Needs a GPU.

The batches are rotated, and together are larger than the CPU's caches.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tvm

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._tools.resnet50 import build_resnet50, seeded_parameters

BATCH, ROTATED = 128, 8
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def normalized(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(((np.float32(pixels) / 255 - MEAN) / STD).transpose(0, 3, 1, 2))


def open_models(folder: Path, samples: np.ndarray) -> tuple[ci8.Model, ci8.Model]:
    if not (folder / "pixels.so").exists():
        network = build_resnet50(seeded_parameters())
        quick = {"method": "minmax", "bias_correction": False, "equalization": False}
        quantized = ci8.quantize(network, normalized(samples), mean=MEAN, std=STD, **quick)
        ci8.compile(quantized).save(folder / "floats.so")
        ci8.compile(quantized, pixels="nhwc").save(folder / "pixels.so")
    with ci8.options(tuning="wait"):
        return ci8.load(folder / "floats.so"), ci8.load(folder / "pixels.so")


def report(row: str, results: Iterable[object], seconds: float) -> None:
    """`results` never ends. The first few, which allocate, are not counted."""
    timed = itertools.islice(results, ROTATED, None)
    next(timed)
    start = time.perf_counter()
    for count, _ in enumerate(timed, 1):
        if (elapsed := time.perf_counter() - start) > seconds:
            print(f"{row:44} {1e3 * elapsed / count:7.3f} ms {BATCH * count / elapsed:8,.0f}/s")
            return


def on_device(model: ci8.Model, batch: np.ndarray) -> Iterable[object]:
    tensor = tvm.runtime.tensor(batch, tvm.cuda())
    while True:
        yield from (model(tensor) for _ in range(ROTATED - 1))
        last = model(tensor)
        tvm.cuda().sync()
        yield last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--ahead", type=int, nargs="+", default=[4], help="as in Model.map")
    parser.add_argument("--keep", type=Path, help="a folder for the libraries, to use them again")
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    pixels = list(random.integers(0, 256, (ROTATED, BATCH, 224, 224, 3), np.uint8))
    floats = list(map(normalized, pixels[:2]))
    with tempfile.TemporaryDirectory() as scratch:
        plain, fused = open_models(arguments.keep or Path(scratch), pixels[0][:2])
    for actual, batch in zip(fused.map(pixels[:2]), floats, strict=True):
        if not np.array_equal(actual, plain(batch)):
            sys.exit("the results from pixels differ from those from floats")

    print(f"{tvm.cuda().device_name}, batch {BATCH}")
    rows = {
        "float32 on the GPU": on_device(plain, floats[0]),
        "uint8 on the GPU": on_device(fused, pixels[0]),
        "float32 from numpy, one call at a time": map(plain, itertools.cycle(floats)),
        "uint8 from numpy, one call at a time": map(fused, itertools.cycle(pixels)),
    }
    for ahead in arguments.ahead:
        results = fused.map(itertools.cycle(pixels), ahead=ahead)
        rows[f"uint8 from numpy, through map, {ahead} ahead"] = results
    target = np.zeros_like(pixels[0])
    rows["one core only copying the uint8"] = (
        np.copyto(target, batch) for batch in itertools.cycle(pixels)
    )
    for row in list(rows):
        report(row, rows.pop(row), arguments.seconds)


if __name__ == "__main__":
    main()
