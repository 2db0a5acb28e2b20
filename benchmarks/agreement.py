"""How often a quantized classifier picks the float model's class.

    python benchmarks/agreement.py FLOAT.onnx INT8.onnx|INT8.so FOLDER [--device cpu]

The float model runs in onnxruntime. FLOAT may also be an .npy file of its logits, in file order.
If every photo's name starts with its class's index and an underscore, top-1 is given too.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._data.images import Preprocessor
from tvm_cudnn_int8._data.photo_files import find_photos, open_photo

BATCH = 8


def in_batches(classify, images: np.ndarray) -> np.ndarray:
    return np.concatenate([classify(images[i : i + BATCH]) for i in range(0, len(images), BATCH)])


def float_logits(path: Path, images: np.ndarray) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return in_batches(lambda x: session.run(None, {session.get_inputs()[0].name: x})[0], images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float", "int8", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device")
    arguments = parser.parse_args()

    preprocess = Preprocessor(224, 224, 3, channels_first=True)
    paths, _ = find_photos([arguments.folder])
    images = np.stack([preprocess(open_photo(path)) for path in paths])
    open_model = ci8.load if arguments.int8.suffix == ".so" else ci8.compile
    logits = in_batches(open_model(arguments.int8, device=arguments.device), images)
    ours, theirs = logits.argmax(1), float_logits(arguments.float, images).argmax(1)
    same = ours == theirs
    print(f"{arguments.int8.name}: same class on {same.sum()} of {len(same)} ({same.mean():.2%})")
    prefixes = [path.name.partition("_")[0] for path in paths]
    if all(prefix.isdecimal() for prefix in prefixes):
        int8, exact = ((picks == np.array(prefixes, int)).mean() for picks in (ours, theirs))
        print(f"top-1 {int8:.2%}, which is {int8 / exact:.2%} of the float model's {exact:.2%}")


if __name__ == "__main__":
    main()
