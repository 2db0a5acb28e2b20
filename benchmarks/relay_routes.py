"""Times a quantized Relay graph on the GPU: fused, by the strategy alone, and by stock TVM.

    python examples/relay_resnet50.py --save resnet50.json
    python benchmarks/relay_routes.py resnet50.json

Needs TVM 0.19 with CUDA.
"""

import tvm_cudnn_int8 as ci8  # isort: skip

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

ROUTES = ("fused", "strategy", "stock")


def build(graph: Path, route: str, target: str, library: Path) -> None:
    mod = tvm.ir.load_json(graph.read_text())
    full = target if route == "stock" else f"{target} -libs=cudnn"
    with ci8.options(fusion=route == "fused"), tvm.transform.PassContext(opt_level=3):
        relay.build(mod, tvm.target.Target(full, host="llvm")).export_library(library)


def measure(library: Path, device: tvm.runtime.Device) -> dict[str, float]:
    """Milliseconds for one run, over 15 rounds of at least 50 ms, after one that tunes."""
    with ci8.options(tuning="wait"):
        module = graph_executor.GraphModule(tvm.runtime.load_module(library)["default"](device))
    image = module.get_input("input")
    module.run(input=np.random.default_rng(0).normal(size=image.shape).astype(image.dtype))
    result = module.benchmark(device, repeat=15, number=1, min_repeat_ms=50)
    return {name: getattr(result, name) * 1000 for name in ("median", "min", "max")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph", type=Path, help="from tvm.ir.save_json, with an input 'input'")
    parser.add_argument("--target", default="cuda", help="without -libs")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--libraries", type=Path, help="a folder to keep builds in, and reuse")
    arguments = parser.parse_args()

    device = tvm.device(tvm.target.Target(arguments.target).kind.name)
    with tempfile.TemporaryDirectory() as scratch:
        for route in arguments.routes:
            library = Path(arguments.libraries or scratch, f"{route}.so")
            if not library.exists():
                library.parent.mkdir(parents=True, exist_ok=True)
                build(arguments.graph, route, arguments.target, library)
            milliseconds = measure(library, device)
            print(json.dumps({"route": route, "device": device.device_name, **milliseconds}))


if __name__ == "__main__":
    main()
