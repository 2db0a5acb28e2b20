"""The peer: a network in float16 under torch.compile, frozen, channels-last, in a CUDA graph."""

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness.contestants import replayed
from harness.timing import input_count

from .networks import architecture, condition
from .rows import CALIBRATION_IMAGES, Row


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _inductor_in_turns(lock: Path, mode: str) -> Callable:
    """Inductor picks kernels by timing them, which another process on the GPU would spoil.

    It does so in a first call, and under max-autotune also while it compiles.
    """
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    tunes = mode == "max-autotune"
    options = list_mode_options("max-autotune-no-cudagraphs") if tunes else {}  # we capture it

    def backend(graph: torch.fx.GraphModule, inputs: list) -> Callable:
        with _alone(lock) if tunes else contextlib.nullcontext():
            compiled = compile_fx(graph, inputs, config_patches=options)

        def call(*arguments: torch.Tensor) -> object:
            with _alone(lock):
                return compiled(*arguments)

        return call

    return backend


class Peer:
    @torch.no_grad()
    def __init__(self, row: Row, folder: Path, batch: int, device: str, mode: str):
        from torch._inductor import config

        config.freezing = True
        torch.backends.cudnn.benchmark = True
        samples = torch.from_numpy(row.samples(CALIBRATION_IMAGES))
        network = condition(architecture(row.network), samples)
        network.to(device, torch.half, memory_format=torch.channels_last)
        images = torch.from_numpy(row.samples(batch)).to(device)

        backend = _inductor_in_turns(folder / "lock", mode)

        @torch.compile(fullgraph=True, dynamic=False, backend=backend)
        def forward(x: torch.Tensor) -> object:
            if x.is_floating_point():
                x = x.to(torch.half, memory_format=torch.channels_last)
            return network(x)

        inputs = [images.clone() for _ in range(input_count(images.nbytes))]
        self.milliseconds = replayed(forward, inputs).milliseconds
        self.facts = {"torch": torch.__version__, "peer_mode": mode}
