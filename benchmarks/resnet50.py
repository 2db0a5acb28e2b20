"""Times int8 ResNet50 beside fused fp16 cuDNN and stock TVM. Needs a GPU, PyTorch and torchvision.

Every row starts from float32 NCHW images on the device and ends with logits there. Ours and stock
TVM's are called through TVM's VM. A time is the median over rounds, in each of which every row
takes a turn of back-to-back calls between two CUDA events. The start-up times use a cache of
their own; the rows use yours.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import numpy as np
import onnx
import tvm

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._tools.resnet50 import build_resnet50, seeded_parameters
from tvm_cudnn_int8.quantize import quantize_model

PEER = "fp16 cuDNN, fused"
STOCK = "Stock TVM"
MAIN_ROW = "Ours, symmetric"
# The library and the allowed tactics of each of our rows.
OURS = {
    MAIN_ROW: ("symmetric", None),
    "Ours, default quantization": ("default", None),
    "Ours, cuDNN wherever it has an engine": ("symmetric", ["cudnn"]),
}
INT8_INPUT = "Ours, from int8 input"
INT8_WEIGHTS = 25_502_912
ROUNDS = 9
TURN_MILLISECONDS = 40


def random_images(batch: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)


def quantized_resnet50(form: str) -> onnx.ModelProto:
    network = build_resnet50(seeded_parameters())
    model = quantize_model(network, lambda: [{"images": random_images(2)}], form != "default")
    if form == "int8_input":
        model.graph.input[0].name = model.graph.node[0].output[0]
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
        del model.graph.node[0]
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
    """Loading, creating the CUDA context, tuning or reading the cache, and one call."""
    os.environ["CUDA_CACHE_PATH"] = str(cache / "driver")  # NVRTC's own cache starts empty too
    load, images = ci8.load, random_images(1)
    start = time.perf_counter()
    with ci8.options(cache_dir=cache):
        load(folder / "symmetric.so")(images)
    return time.perf_counter() - start


def fresh_processes(count: int | None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def time_rows(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    import torch

    def milliseconds(call: Callable[[], object], count: int) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()
        start.record()
        for _ in range(count):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / count

    counts = {
        row: max(1, round(TURN_MILLISECONDS / milliseconds(c, 2))) for row, c in calls.items()
    }
    rounds = [
        {row: milliseconds(c, counts[row]) for row, c in calls.items()} for _ in range(ROUNDS)
    ]
    return {row: statistics.median(times[row] for times in rounds) for row in calls}


def vm_call(module: tvm.runtime.Module, images: np.ndarray) -> Callable[[], object]:
    main = tvm.relax.VirtualMachine(module, tvm.cuda(0))["main"]
    tensor = tvm.runtime.tensor(images, tvm.cuda(0))
    return lambda: main(tensor)


def load_ours(form: str, tactics: list[str] | None, folder: Path) -> ci8.Model:
    with ci8.options(tactics=tactics):
        return ci8.load(folder / f"{form}.so")


def measure_batch(batch: int, rows: dict[str, tuple], stock: bool, folder: Path) -> dict:
    import torch
    from fp16_peer import capture_fp16_resnet50

    images = random_images(batch)
    models = {row: load_ours(*how, folder) for row, how in rows.items()}
    calls = {row: vm_call(model._module, images) for row, model in models.items()}
    calls[PEER] = capture_fp16_resnet50(torch.from_numpy(images).cuda())
    if stock:
        calls[STOCK] = vm_call(tvm.runtime.load_module(folder / f"stock{batch}.so"), images)
    times = time_rows(calls)
    profiles = {row: model._query("profile")[0] for row, model in models.items()}
    return {"milliseconds": times, "profiles": profiles}


def measure_throughput(batch: int, folder: Path) -> float:
    images = np.clip(random_images(batch) * 30, -128, 127).astype(np.int8)
    call = vm_call(load_ours("int8_input", None, folder)._module, images)
    return batch / time_rows({INT8_INPUT: call})[INT8_INPUT] * 1e3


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
    parser.add_argument("--quick", action="store_true", help="only our symmetric row and the peer")
    parser.add_argument("--json", type=Path, help="also write everything here, profiles included")
    parser.add_argument("--libraries", type=Path, help="a folder to keep and reuse the builds in")
    arguments = parser.parse_args()
    rows = dict(list(OURS.items())[:1]) if arguments.quick else OURS
    throughput_batches = [] if arguments.quick else arguments.throughput_batch

    results: dict = {"batches": {}, "images_per_second": {}}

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
            names |= {"int8_input", *(f"stock{batch}" for batch in arguments.batch)}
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
    print_report(results)


if __name__ == "__main__":
    main()
