"""What `torch.compile` and the backend add to a call of a float16 ResNet50 at batch 1.

Needs a GPU and torchvision. Each call is waited for, and compared with one of the same model from
`ci8.compile`. A backend that does nothing but call that model shows PyTorch's own share, and on a
module with no weights the least that any backend can add.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torchvision

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8 import _torch_backend

CALLS = 1000


def median_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(CALLS // 50):
        for name, call in calls.items():
            for _ in range(50):
                start = time.perf_counter()
                call()
                torch.cuda.synchronize()
                times[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


class Wrapped(torch.nn.Module):
    """PyTorch keeps its compiled graphs by function, so each setting gets one of its own."""

    def __init__(self, network: torch.nn.Module):
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


class WrappedAgain(Wrapped):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


class Weightless(torch.nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.relu()


def measure(library: Path) -> None:
    torch.manual_seed(0)
    network = torchvision.models.resnet50().eval().cuda().half()
    x = torch.randn(1, 3, 224, 224).cuda().half()
    default = torch.compile(network, backend=_torch_backend.backend)
    frozen = torch.compile(
        Wrapped(network), backend=_torch_backend.backend, options={"frozen": True}
    )
    if not library.exists():
        ci8.compile(network, example_inputs=x).save(library)
    with ci8.options(tuning="wait"):
        model = ci8.load(library)
    empty, least = (
        torch.compile(module, backend=lambda *_: lambda *_: (model(x),))
        for module in (WrappedAgain(network), Weightless())
    )
    # All run the same tuned kernels. The backend's graph gives a tuple.
    as_built = mock.patch.object(_torch_backend._Graph, "_build", lambda *_: lambda x: (model(x),))
    with torch.no_grad(), as_built:
        expected = network(x)
        for result in default(x), frozen(x), empty(x), least(x):
            torch.testing.assert_close(result, expected, rtol=0, atol=0.02 * expected.abs().max())
        calls = {
            "bare": lambda: model(x),
            "least": lambda: least(x),
            "empty": lambda: empty(x),
            "default": lambda: default(x),
            "frozen": lambda: frozen(x),
        }
        times = median_microseconds(calls)
    print(f"{torch.cuda.get_device_name()}: {times['bare']:.1f} us for the bare model")
    for name in "least", "empty", "default", "frozen":
        print(f"{name:8} {times[name] - times['bare']:6.1f} us more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the library, to use it again")
    with tempfile.TemporaryDirectory() as scratch:
        measure((parser.parse_args().keep or Path(scratch)) / "resnet50_float16.so")


if __name__ == "__main__":
    main()
