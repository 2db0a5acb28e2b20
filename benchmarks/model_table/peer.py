"""The peer: a network in float16 under torch.compile, frozen, channels-last, in a CUDA graph."""

import fcntl
import functools
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness.checking import MOST_DISTANCE, as_tuple, distance
from harness.contestants import replayed
from harness.timing import Contestant, input_count

from .networks import architecture, condition
from .rows import CALIBRATION_IMAGES, CHECKED_IMAGES, Row

# By the name that torch.compile's users know. We capture the CUDA graph ourselves.
_INDUCTOR_MODES = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_in_turn = threading.Lock()


def _alone(lock: Path, function: Callable) -> Callable:
    @functools.wraps(function)
    def call(*arguments: object, **settings: object) -> object:
        if _in_turn.locked():  # a convolution that is being timed
            return function(*arguments, **settings)
        with _in_turn, lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return function(*arguments, **settings)

    return call


def _choose_kernels_in_turns(lock: Path) -> None:
    """Inductor and cuDNN pick kernels by timing them, which another process would spoil."""
    from torch._inductor.kernel.conv import aten_convolution
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.select_algorithm import extern_kernels

    benchmarker.benchmark_gpu = _alone(lock, benchmarker.benchmark_gpu)
    extern_kernels.convolution = _alone(lock, aten_convolution.to_callable())


def _compiled(forward: Callable, inputs: list[torch.Tensor], mode: str) -> Contestant:
    settings = {"fullgraph": True, "dynamic": False, "mode": _INDUCTOR_MODES[mode]}
    return replayed(torch.compile(forward, **settings), inputs)


class Peer:
    """Is as fast as the faster of its modes."""

    @torch.no_grad()
    def __init__(self, row: Row, folder: Path, batch: int, device: str, modes: list[str]):
        from torch._inductor import config
        from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

        # Inductor's workers use PyTorch's ptxas. With another, this process would redo their work.
        _set_triton_ptxas_path()
        config.freezing = True
        torch.backends.cudnn.benchmark = True
        _choose_kernels_in_turns(folder / "lock")
        samples = torch.from_numpy(row.samples(CALIBRATION_IMAGES))
        network = condition(architecture(row.network), samples)
        network.to(device, torch.half, memory_format=torch.channels_last)
        images = torch.from_numpy(row.checked_samples(batch)).to(device)

        def forward(x: torch.Tensor) -> object:
            if x.is_floating_point():
                x = x.to(torch.half, memory_format=torch.channels_last)
            return network(x)

        if "ultralytics" in network.__module__:  # it keeps the anchors that its first call makes
            _alone(folder / "lock", forward)(images)
        inputs = [images.clone() for _ in range(input_count(images.nbytes))]
        self._contestants = {mode: _compiled(forward, inputs, mode) for mode in modes}
        self._latest: dict[str, float] = {}
        self._answers = folder / f"{row.name}.npz"
        self.facts = {"torch": torch.__version__}

    def milliseconds(self, count: int) -> float:
        self._latest = {mode: one.milliseconds(count) for mode, one in self._contestants.items()}
        return min(self._latest.values())

    def conclude(self) -> dict:
        """The timed calls must be close to the float network."""
        saved = np.load(self._answers)
        for mode, contestant in self._contestants.items():
            for index, output in enumerate(as_tuple(contestant.results[0])):
                off = distance(
                    output[:CHECKED_IMAGES].float().cpu().numpy(), saved[f"float{index}"]
                )
                if not off <= MOST_DISTANCE:
                    raise ValueError(f"fp16 in {mode} mode is {off:.0%} from the float network")
        return {"peer_modes_in_last_turn": self._latest}
