"""Times YOLOv8n at batch 1, exported with and without `nms=True`. Needs a GPU and Ultralytics.

The weights are seeded, so the confidence limit is moved to give each number of candidates. Each
result is checked against onnxruntime's post-processing of the same predictions.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tvm
from harness.contestants import called
from harness.timing import take_turns

import tvm_cudnn_int8 as ci8

CANDIDATES = 0, 100, 1000, 8400
IMAGES = np.random.default_rng(0).random((2, 3, 640, 640), np.float32)


def export(network: str, folder: Path) -> None:
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    detector = YOLO(f"{network}.yaml")
    for layer in detector.model.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        detector.model(torch.from_numpy(IMAGES))  # or the activations would fade to nothing
    detector.save(folder / "seeded.pt")
    for name, nms in ("plain", False), ("boxes", True):
        path = YOLO(folder / "seeded.pt").export(format="onnx", nms=nms, simplify=False)
        quick = {"method": "minmax", "bias_correction": False, "equalization": False}
        ci8.quantize(path, IMAGES, folder / f"{name}.onnx", **quick)


def with_limit(model: onnx.ModelProto, limit: float) -> onnx.ModelProto:
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    changed.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(limit), "limit"))
    next(node for node in changed.graph.node if node.op_type == "Greater").input[1] = "limit"
    return changed


def predictions_name(model: onnx.ModelProto) -> str:
    return next(node.input[0] for node in model.graph.node if node.name == "/Transpose")


def by_onnxruntime(model: onnx.ModelProto, predictions: np.ndarray) -> np.ndarray:
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
    name = predictions_name(model)
    ending = extractor.extract_model([name], [model.graph.output[0].name])
    session = onnxruntime.InferenceSession(ending.SerializeToString())
    return session.run(None, {name: predictions})[0]


def compile_all(folder: Path, device: str) -> None:
    boxes, both = (onnx.load(folder / "boxes.onnx") for _ in range(2))
    both.graph.output.add(name=predictions_name(both))
    for name, model in ("plain", folder / "plain.onnx"), ("both", both):
        ci8.compile(model).save(folder / f"{name}.so")
    _, predictions = ci8.load(folder / "both.so", device=device)(IMAGES[:1])
    scores = np.float32([*np.sort(predictions[0, 4:].max(0))[::-1], -1])
    np.save(folder / "scores.npy", scores)
    for count in CANDIDATES:
        ci8.compile(with_limit(boxes, scores[count])).save(folder / f"{count}.so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="yolov8n")
    parser.add_argument("--keep", type=Path, help="a folder for the libraries, to use them again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ci8.options(tuning="wait"):
        folder = arguments.keep or Path(scratch)
        if not (folder / f"{CANDIDATES[-1]}.so").exists():
            # Ultralytics may hide the GPU from the process that it exports in.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(export, arguments.network, folder).result()
            compile_all(folder, "cuda")
        models = {n: ci8.load(folder / f"{n}.so") for n in ("plain", *map(str, CANDIDATES))}
        _, predictions = ci8.load(folder / "both.so")(IMAGES[:1])
        boxes, scores = onnx.load(folder / "boxes.onnx"), np.load(folder / "scores.npy")
    expected = {
        str(n): by_onnxruntime(with_limit(boxes, scores[n]), predictions) for n in CANDIDATES
    }
    gpu = tvm.cuda()
    inputs = [tvm.runtime.tensor(IMAGES[:1], gpu) for _ in range(4)]
    contestants = {name: called(model, inputs, gpu.sync) for name, model in models.items()}
    times = take_turns({name: one.milliseconds for name, one in contestants.items()})
    print(f"{gpu.device_name}: {1e3 * times['plain']:.1f} us without suppression")
    wrong = []
    for name, wanted in expected.items():
        added, kept = 1e3 * (times[name] - times["plain"]), (wanted[0, :, 4] > 0).sum()
        print(f"{name:>5} candidates, {kept:3} boxes: {added:5.1f} us more")
        if not np.allclose(contestants[name].results[0].numpy(), wanted, 1e-5, 1e-5):
            wrong.append(name)
    if wrong:
        sys.exit(f"the boxes differ from onnxruntime's for {', '.join(wrong)} candidates")


if __name__ == "__main__":
    main()
