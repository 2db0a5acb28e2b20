"""Times what a service meets: first calls, new sizes, host arrays and threads. Needs a GPU.

The network is the seeded int8 ResNet50, and for open sizes also YOLOv8n, SegFormer-B0 and BERT.
Each start is timed in a process of its own, with an empty cache, from `load` to the first result.
ResNet50's timed results must have the CPU reference's bits.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import numpy as np
import tvm
from harness import open_sizes
from harness.checking import sample_images

import tvm_cudnn_int8 as ci8

BATCH, DISTINCT_IMAGES, THREADS = 128, 4, 4
NEW_BATCHES = 100, 32, 1


def build(folder: Path) -> None:
    from resnet50 import quantized_resnet50

    network = quantized_resnet50("symmetric")
    card = f"cuda -arch=sm_{tvm.cuda(0).compute_version.replace('.', '')}"
    ci8.compile(network).save(folder / "any.so")
    ci8.compile(network, card).save(folder / "named.so")
    ci8.compile(network, pixels="nhwc", mean=0.45, std=0.25).save(folder / "pixels.so")
    pixels = np.random.default_rng(0).integers(0, 256, (DISTINCT_IMAGES, 224, 224, 3), np.uint8)
    for name, images in (("any", sample_images(DISTINCT_IMAGES, 224)), ("pixels", pixels)):
        logits = ci8.load(folder / f"{name}.so", device="cpu")(images)
        np.savez(folder / name, images=images, logits=logits)


class Examples:
    def __init__(self, path: Path):
        self._images, self._logits = (np.load(path)[name] for name in ("images", "logits"))

    def images(self, batch: int) -> np.ndarray:
        return self._images[np.arange(batch) % len(self._images)]

    def check(self, logits: np.ndarray) -> None:
        if not np.array_equal(logits, self._logits[np.arange(len(logits)) % len(self._logits)]):
            raise RuntimeError(f"a result at batch {len(logits)} is not the reference's")


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = perf_counter()
    result = work()
    return perf_counter() - start, result


def median_ms(work: Callable[[], Any], repeats: int = 15) -> float:
    return 1e3 * statistics.median(seconds(work)[0] for _ in range(repeats))


def device_ms(model: ci8.Model, examples: Examples, batch: int) -> float:
    tensor, calls = tvm.runtime.tensor(examples.images(batch), tvm.cuda(0)), 10

    def run() -> Any:
        results = [model(tensor) for _ in range(calls)]
        tvm.cuda(0).sync()
        return results[-1]

    examples.check(run().numpy())
    return median_ms(run, 3) / calls


def first_calls(
    folder: Path, library: str, batches: tuple[int, ...] = (BATCH, *NEW_BATCHES)
) -> dict[str, float]:
    """The times on the device are taken at once, while tuning runs beside them."""
    examples, found = Examples(folder / "any.npz"), {}
    first, *others = batches
    images = examples.images(first)
    with tempfile.TemporaryDirectory() as cache, ci8.options(cache_dir=cache, tuning="background"):
        load = ci8.load
        start = perf_counter()
        model = load(folder / library)
        logits = model(images)
        found["first call, s"] = perf_counter() - start
        examples.check(logits)
        found[f"batch {first} at first, ms"] = device_ms(model, examples, first)
        for batch in others:
            tensor = tvm.runtime.tensor(examples.images(batch), tvm.cuda(0))
            time, logits = seconds(lambda tensor=tensor: model(tensor).numpy())
            examples.check(logits)
            found[f"first call at batch {batch}, ms"] = 1e3 * time
            found[f"batch {batch} at first, ms"] = device_ms(model, examples, batch)
        unloading = perf_counter()
        model = None
        found["unloading while it tunes, s"] = perf_counter() - unloading
    return found


def first_call_of(library: Path) -> dict[str, float]:
    """Of another network, at batch 1. Its result is not checked."""
    with tempfile.TemporaryDirectory() as cache, ci8.options(cache_dir=cache, tuning="background"):
        load = ci8.load
        start = perf_counter()
        model = load(library)
        model(*(np.zeros((1, *spec.shape[1:]), spec.dtype) for spec in model.inputs))
        time, model = perf_counter() - start, None
    return {"first call with an empty cache, s": time}


def tuned(folder: Path, name: str, batches: tuple[int, ...]) -> tuple[ci8.Model, Examples]:
    model, examples = ci8.load(folder / f"{name}.so"), Examples(folder / f"{name}.npz")
    for batch in batches:
        model(examples.images(batch))
        model.wait_for_tuning()
    return model, examples


def from_host(model: ci8.Model, examples: Examples) -> dict[str, float]:
    images = examples.images(BATCH)
    examples.check(model(images))
    return {
        f"batch {BATCH} from float32 numpy, ms": median_ms(lambda: model(images)),
        "one thread copies on the host, GB/s": host_copy_rate(images),
    }


def host_copy_rate(images: np.ndarray) -> float:
    copy = images.copy()
    return images.nbytes / 1e6 / median_ms(lambda: np.copyto(copy, images), 5)


def from_pixels(model: ci8.Model, examples: Examples) -> dict[str, float]:
    # More than the processor's cache holds.
    batches, count = [examples.images(BATCH) for _ in range(12)], 300
    list(model.map(batches))
    time, results = seconds(lambda: list(model.map(batches * (count // len(batches)))))
    for logits in results:
        examples.check(logits)
    return {"from uint8 NHWC numpy, images/s": count * BATCH / time}


def threads(model: ci8.Model, examples: Examples) -> dict[str, float]:
    """At batch 1, each thread with a PyTorch stream of its own."""
    import torch

    image, calls = torch.from_numpy(examples.images(1)).cuda(), 1000
    streams = [torch.cuda.Stream() for _ in range(THREADS)]

    def rate(count: int, waits: bool) -> float:
        ready = threading.Barrier(count)

        def work(stream: Any) -> Any:
            with torch.cuda.stream(stream):
                ready.wait()
                for _ in range(calls):
                    logits = model(image)
                    if waits:
                        stream.synchronize()
                return logits.cpu().numpy()

        with ThreadPoolExecutor(count) as pool:
            time, results = seconds(lambda: list(pool.map(work, streams[:count])))
        for logits in results:
            examples.check(logits)
        return count * calls / time

    def host_microseconds(tensor: Any) -> float:
        def enqueue() -> float:
            torch.cuda.synchronize()
            return seconds(lambda: [model(tensor) for _ in range(8)])[0] / 8

        return 1e6 * statistics.median(enqueue() for _ in range(50))

    rate(THREADS, False)
    model.wait_for_tuning()  # now that it has seen calls overlap
    rate(THREADS, False)  # makes the lanes
    found = {
        f"{count} at batch 1, {manner}, calls/s": rate(number, waits)
        for manner, waits in (("without waiting", False), ("waiting for each result", True))
        for count, number in (("one thread", 1), (f"{THREADS} threads", THREADS))
    }
    own = tvm.runtime.tensor(examples.images(1), tvm.cuda(0))
    for name, tensor in (("PyTorch", image), ("TVM", own)):
        found[f"host time of a call with {name}'s tensors, us"] = host_microseconds(tensor)
    return found


def steady(folder: Path) -> dict[str, float]:
    batches = BATCH, *NEW_BATCHES
    model, examples = tuned(folder, "any", batches)
    return {
        **{f"batch {batch} tuned, ms": device_ms(model, examples, batch) for batch in batches},
        **from_host(model, examples),
        **from_pixels(*tuned(folder, "pixels", (BATCH,))),
        **threads(model, examples),
    }


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def sections(folder: Path, also: list[Path], networks: list[str]) -> Iterator[tuple[Any, ...]]:
    """Each is a title, a function and its arguments. Libraries are built as they are needed."""
    if not (folder / "pixels.npz").exists():
        in_fresh_process(build, folder)
    yield "With an empty cache", first_calls, folder, "any.so"
    yield "The same from batch 1", first_calls, folder, "any.so", (1, BATCH, 32)
    yield "Saved for this card", first_calls, folder, "named.so"
    yield "Tuned", steady, folder
    yield from ((path.name, first_call_of, path) for path in also)
    for name in networks:
        if not (folder / f"{name}_named.so").exists():
            in_fresh_process(open_sizes.build, name, folder)
        alone = folder / f"{name}_{open_sizes.label(open_sizes.compared_shapes(name)[0])}.so"
        yield alone.name, first_call_of, alone
        yield f"Open {name}, with an empty cache", open_sizes.first_calls, name, folder, "any"
        yield f"Open {name}, saved for this card", open_sizes.first_calls, name, folder, "named"
        yield f"Open {name}, tuned", open_sizes.tuned, name, folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", type=Path, help="a folder to keep and reuse the builds in")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="libraries to start too")
    parser.add_argument(
        "--open-sizes",
        nargs="*",
        choices=open_sizes.SHAPES,
        default=list(open_sizes.SHAPES),
        help="the networks to run at several sizes",
    )
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.libraries or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for title, *measure in sections(folder, arguments.also, arguments.open_sizes):
            results[title] = in_fresh_process(*measure)
            print(f"\n| {title} | |\n|---|---|")
            for name, value in results[title].items():
                digits = 0 if value >= 100 else 3 if value < 2 else 1
                print(f"| {name} | {value:,.{digits}f} |", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
