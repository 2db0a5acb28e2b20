"""Times int8 ResNet50 beside fused fp16 cuDNN and stock TVM. Needs a GPU, PyTorch and torchvision.

Every row starts from float32 NCHW images on the device and ends with logits there. Ours is called
as a user calls it, with PyTorch's tensors, and stock TVM's through its VM. Each rotates among
several batches. A time is the median over rounds, in each of which every row takes a turn of
back-to-back calls. The logits that those calls gave are then checked, and a wrong one ends the run.
TensorRT is a row too where it is installed.
The start-up times use a cache of their own; the rows use yours.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import numpy as np
import onnx
import onnxruntime
import tvm
from harness.checking import MOST_DISTANCE, distance, sample_images
from harness.contestants import called, read_sensors, replayed
from harness.timing import Contestant, input_count, sustain, take_turns

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._tools.resnet50 import build_resnet50, seeded_parameters
from tvm_cudnn_int8.quantize import quantize_model

PEER = "fp16 cuDNN, fused"
STOCK = "Stock TVM"
TENSORRT = "TensorRT, symmetric"
MAIN_ROW = "Ours, symmetric"
# The library and the allowed tactics of each of our rows.
OURS = {
    MAIN_ROW: ("symmetric", None),
    "Ours, default quantization": ("default", None),
    "Ours, cuDNN wherever it has an engine": ("symmetric", ["cudnn"]),
}
INT8_INPUT = "Ours, from int8 input"
INT8_WEIGHTS = 25_502_912
CHECKED_IMAGES = 16


def random_batches(batch: int, dtype: str = "float32") -> list[np.ndarray]:
    count = input_count(batch * 3 * 224 * 224 * np.dtype(dtype).itemsize)
    batches = (sample_images(batch, 224, seed) for seed in range(1, count + 1))
    return list(map(quantized_images, batches) if dtype == "int8" else batches)


def input_quantizer(model: onnx.ModelProto) -> onnx.NodeProto:
    (node,) = (node for node in model.graph.node if "images" in node.input)
    return node


def quantized_images(images: np.ndarray) -> np.ndarray:
    """As the symmetric model's first node gives them."""
    model = quantized_resnet50("symmetric")
    (scale,) = (t for t in model.graph.initializer if t.name == input_quantizer(model).input[1])
    return np.rint(images / onnx.numpy_helper.to_array(scale)).clip(-128, 127).astype(np.int8)


@functools.cache
def quantized_resnet50(form: str) -> onnx.ModelProto:
    network = build_resnet50(seeded_parameters())
    model = quantize_model(network, lambda: [{"images": sample_images(8, 224)}], form != "default")
    if form == "int8_input":
        quantize = input_quantizer(model)
        model.graph.input[0].name = quantize.output[0]
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
        model.graph.node.remove(quantize)
    return model


def build(name: str, folder: Path) -> None:
    """Writes `name`.so, for one of our forms or for "stock" and a batch."""
    from tvm.relax.frontend.onnx import from_onnx

    path = folder / f"{name}.so"
    if name.startswith("stock"):
        shape = [int(name.removeprefix("stock")), 3, 224, 224]
        mod = from_onnx(quantized_resnet50("symmetric"), {"images": shape})
        tvm.compile(mod, tvm.target.Target.from_device(tvm.cuda(0))).export_library(path)
    else:
        ci8.compile(quantized_resnet50(name)).save(path)


def seconds_to_first_result(folder: Path, cache: Path) -> float:
    """Loading, creating the CUDA context, compiling or reading the cache, and one call."""
    os.environ["CUDA_CACHE_PATH"] = str(cache / "driver")  # NVRTC's own cache starts empty too
    load, images = ci8.load, sample_images(1, 224)
    start = time.perf_counter()
    with ci8.options(cache_dir=cache):
        model = load(folder / "symmetric.so")
    model(images)
    seconds = time.perf_counter() - start
    model.wait_for_tuning()  # for the warm start that follows
    return seconds


def fresh_processes(count: int | None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def in_onnxruntime(form: str) -> Callable[[np.ndarray], np.ndarray]:
    """Unfused, since its int8 kernels saturate on some processors."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        quantized_resnet50(form).SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return lambda images: session.run(None, {session.get_inputs()[0].name: images})[0]


@dataclasses.dataclass
class Row:
    name: str
    contestant: Contestant
    batches: list[np.ndarray]
    expected: Callable[[np.ndarray], np.ndarray]
    to_numpy: Callable[[Any], np.ndarray] = lambda logits: logits.float().cpu().numpy()

    def check(self) -> float:
        """The distance of the timed calls' own results, for images from all over each batch."""
        results, batch = self.contestant.results, len(self.batches[0])
        count = min(batch, max(2, CHECKED_IMAGES // len(results)))
        picks = np.linspace(0, batch - 1, count).round().astype(int)
        actual = np.concatenate([self.to_numpy(logits)[picks] for logits in results.values()])
        images = np.concatenate([self.batches[place][picks] for place in results])
        found = distance(actual, self.expected(images))
        if not found <= MOST_DISTANCE:
            raise SystemExit(f"{self.name} is wrong: {found:.0%} from the expected logits")
        return found


def on_gpu(batches: list[np.ndarray]) -> list:
    import torch

    return [torch.from_numpy(images).cuda() for images in batches]


def our_row(name: str, form: str, model: ci8.Model, batches: list[np.ndarray]) -> Row:
    import torch

    contestant = called(model, on_gpu(batches), torch.cuda.synchronize)
    return Row(name, contestant, batches, in_onnxruntime(form))


def peer_row(batches: list[np.ndarray]) -> Row:
    import torch
    import torchvision
    from fp16_peer import fused_fp16

    torch.manual_seed(0)
    network = torchvision.models.resnet50().eval().requires_grad_(False)
    contestant = replayed(fused_fp16(network), on_gpu(batches))
    return Row(PEER, contestant, batches, lambda images: network(torch.from_numpy(images)).numpy())


def tensorrt_row(batches: list[np.ndarray]) -> Row:
    from tensorrt_peer import tensorrt_engine

    engine = tensorrt_engine(quantized_resnet50("symmetric"), batches[0].shape)
    return Row(TENSORRT, replayed(engine, on_gpu(batches)), batches, in_onnxruntime("symmetric"))


def stock_row(library: Path, batches: list[np.ndarray]) -> Row:
    device = tvm.cuda(0)
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), device)["main"]
    contestant = called(main, [tvm.runtime.tensor(x, device) for x in batches], device.sync)
    return Row(STOCK, contestant, batches, in_onnxruntime("symmetric"), lambda y: y.numpy())


def load_ours(form: str, tactics: list[str] | None, folder: Path) -> ci8.Model:
    with ci8.options(tactics=tactics, tuning="wait"):
        return ci8.load(folder / f"{form}.so")


def measure_batch(batch: int, ours: dict[str, tuple], stock: bool, folder: Path) -> dict:
    batches = random_batches(batch)
    models = {name: load_ours(*how, folder) for name, how in ours.items()}
    rows = [our_row(name, ours[name][0], model, batches) for name, model in models.items()]
    rows.append(peer_row(batches))
    if importlib.util.find_spec("tensorrt"):
        rows.append(tensorrt_row(batches))
    if stock:
        rows.append(stock_row(folder / f"stock{batch}.so", batches))
    return {
        "milliseconds": take_turns({row.name: row.contestant.milliseconds for row in rows}),
        "distances": {row.name: row.check() for row in rows},
        "profiles": {name: model._query("profile")[0] for name, model in models.items()},
    }


def int8_input_row(batch: int, folder: Path) -> Row:
    model = load_ours("int8_input", None, folder)
    return our_row(INT8_INPUT, "int8_input", model, random_batches(batch, "int8"))


def measure_throughput(batch: int, folder: Path) -> float:
    row = int8_input_row(batch, folder)
    milliseconds = take_turns({row.name: row.contestant.milliseconds})[row.name]
    row.check()
    return batch / milliseconds * 1e3


def measure_sustained(batch: int, seconds: float, folder: Path) -> dict:
    row = int8_input_row(batch, folder)
    held = sustain(row.contestant, seconds, read_sensors)
    return {
        "seconds": seconds,
        "images_per_second": batch / held.milliseconds * 1e3,
        "last_images_per_second": batch / held.last_milliseconds * 1e3,
        "distance": row.check(),
        **dataclasses.asdict(held),
    }


def describe_sustained(held: dict) -> str:
    sensors = (
        "{median:.0f} {unit} ({min:.0f} to {max:.0f})".format(unit=unit, **values)
        for unit, values in held["sensors"].items()
    )
    return (
        "for {seconds:g} s: {images_per_second:,.0f} images/s, "
        "{last_images_per_second:,.0f} in the last tenth, at ".format(**held)
        + ", ".join(sensors)
    )


def print_report(results: dict) -> None:
    batches = results["batches"]
    first = next(iter(batches.values()))
    print(
        f"\n{next(iter(first['profiles'].values()))['environment']}, {os.cpu_count()} CPU cores\n"
    )
    print("| ms (times as fast as the peer) |", " | ".join(f"Batch {b}" for b in batches), "|")
    print("|---" * (len(batches) + 1) + "|")
    for row in first["milliseconds"]:
        times = (result["milliseconds"] for result in batches.values())
        print(
            f"| {row} |", " | ".join(f"{t[row]:.3f} ({t[PEER] / t[row]:.2f})" for t in times), "|"
        )
    print()
    for batch, rate in results["images_per_second"].items():
        print(f"{INT8_INPUT}, batch {batch}: {rate:,.0f} images/s")
    for batch, held in results["sustained"].items():
        print(f"{INT8_INPUT}, batch {batch}, {describe_sustained(held)}")
    worst = max(d for result in batches.values() for d in result["distances"].values())
    print(f"Logits: at most {worst:.1%} from those expected, of {MOST_DISTANCE:.0%} allowed")
    arena = max(r["profiles"][MAIN_ROW]["arena_bytes"] / b for b, r in batches.items())
    print(f"Arena: at most {arena / 1e6:.2f} MB an image")
    print(f"Library, runtime included: {results['library_ratio']:.3f} times the int8 weights")
    print(
        "First result: {cold:.1f} s with an empty cache, {warm:.2f} s with a warm one".format(
            **results
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--throughput-batch", type=int, nargs="*", default=[256, 512])
    parser.add_argument("--quick", action="store_true", help="only our symmetric row and the peers")
    parser.add_argument(
        "--sustained",
        type=float,
        default=0,
        metavar="SECONDS",
        help="also hold each throughput batch this long, with clocks and power; needs nvidia-ml-py",
    )
    parser.add_argument("--json", type=Path, help="also write everything here, profiles included")
    parser.add_argument("--libraries", type=Path, help="a folder to keep and reuse the builds in")
    arguments = parser.parse_args()
    rows = dict(list(OURS.items())[:1]) if arguments.quick else OURS
    throughput_batches = [] if arguments.quick else arguments.throughput_batch
    sustained_batches = arguments.throughput_batch if arguments.sustained > 0 else []

    results: dict = {"batches": {}, "images_per_second": {}, "sustained": {}}

    def record(table: dict, key: object, value: object) -> None:
        """The whole run takes minutes, so each result is shown and saved as it comes."""
        table[key] = value
        print(key, value["milliseconds"] if isinstance(value, dict) else value, file=sys.stderr)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.libraries or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        names = {form for form, _ in rows.values()}
        if not arguments.quick:
            names |= {f"stock{batch}" for batch in arguments.batch}
        if throughput_batches or sustained_batches:
            names.add("int8_input")
        missing = [name for name in names if not (folder / f"{name}.so").exists()]
        with fresh_processes(None) as pool:
            list(pool.map(build, missing, [folder] * len(missing)))

        record(results, "library_ratio", (folder / "symmetric.so").stat().st_size / INT8_WEIGHTS)
        for state in ("cold", "warm"):
            with fresh_processes(1) as pool:
                seconds = pool.submit(seconds_to_first_result, folder, Path(scratch, "cache"))
                record(results, state, seconds.result())
        for batch in arguments.batch:
            record(
                results["batches"], batch, measure_batch(batch, rows, not arguments.quick, folder)
            )
        for batch in throughput_batches:
            record(results["images_per_second"], batch, measure_throughput(batch, folder))
        for batch in sustained_batches:
            record(
                results["sustained"], batch, measure_sustained(batch, arguments.sustained, folder)
            )
    print_report(results)


if __name__ == "__main__":
    main()
