"""Checks that many runs, and many loads and frees, leave memory flat and the result the same.

Run it alone on the GPU, since it watches the whole device's free memory.
"""

import gc
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
from cuda.bindings import driver

import tvm_cudnn_int8 as ci8

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.models import residual_net

RUNS, CYCLES = 100_000, 200
MOST_GROWTH = 4 * 2**20


def memory_in_use() -> np.ndarray:
    """On the host, and on the device."""
    gc.collect()
    _, free, total = driver.cuMemGetInfo()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([resident_pages * resource.getpagesize(), total - free])


def stays_flat(what: str, step, count: int) -> bool:
    for _ in range(count // 10):
        step()
    before = memory_in_use()
    for _ in range(count):
        step()
    growth = memory_in_use() - before
    print(f"{count:,} {what}: host {growth[0] / 1024:+.0f} KiB, device {growth[1] / 1024:+.0f} KiB")
    return bool((growth <= MOST_GROWTH).all())


def soak(path: Path, tactic: str, x: np.ndarray, expected: np.ndarray) -> bool:
    tensor = tvm.runtime.tensor(x, tvm.cuda(0))

    def run(model: ci8.Model) -> None:
        if not np.array_equal(model(tensor).numpy(), expected):
            sys.exit(f"{tactic} gave another result")

    with ci8.options(tactics=[tactic], tuning="wait"):
        model = ci8.load(path)
        flat = stays_flat(f"runs by {tactic}", lambda: run(model), RUNS)
        return (
            stays_flat(f"loads and frees by {tactic}", lambda: run(ci8.load(path)), CYCLES) and flat
        )


def main() -> None:
    net, y = residual_net()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        ci8.compile(net.module(y)).save(path)
        results = [soak(path, tactic, net.arrays[0], y.value) for tactic in ("cudnn", "mma")]
    sys.exit(0 if all(results) else "memory grew")


if __name__ == "__main__":
    main()
