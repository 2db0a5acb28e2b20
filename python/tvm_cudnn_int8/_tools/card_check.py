"""Runs each tactic on the card at hand, and compares it with the CPU reference."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._api import compile
from .._model import Model, load
from .._options import options
from .probes import PROBES


@dataclass(frozen=True)
class Verdict:
    tactic: str
    layers: int = 0  # that it ran: none if it is not for this card
    candidates: int = 0  # that agreed with the plainest kernel
    error: float | None = None  # the largest in the output, as a share of the largest output
    problems: tuple[str, ...] = ()


def judge(tactic: str, model: Model, x: np.ndarray, expected: Any, tolerance: float) -> Verdict:
    # The second call replays what the first one set up.
    error = float(np.max([np.abs(model(x) - expected) for _ in range(2)]) / np.abs(expected).max())
    stages = [stage for region in model._query("profile") for stage in region["stages"]]
    tried = [
        (stage["signature"], candidate)
        for stage in stages
        for candidate in stage["candidates"]
        if candidate["tactic"] == tactic
    ]
    problems = [
        f"{signature}, with {candidate['knobs']}: {candidate['rejection']}"
        for signature, candidate in tried
        if candidate["rejection"].startswith("failed") and tactic != "cudnn"
    ]
    if not error <= tolerance:
        problems.append(f"the output is {error:.2%} off the reference's")
    return Verdict(
        tactic,
        sum(stage["tactic"] == tactic for stage in stages),
        sum(not candidate["rejection"] for _, candidate in tried),
        error,
        tuple(problems),
    )


def check_tactics(tactics: Collection[str], device: str) -> Iterator[Verdict]:
    """Starts from an empty cache, so that nothing is taken on trust."""
    with tempfile.TemporaryDirectory() as folder:
        for index, probe in enumerate(PROBES):
            wanted = [tactic for tactic in probe.tactics if tactic in tactics]
            if not wanted:
                continue
            network, x = probe.make()
            library = Path(folder, f"{index}.so")
            compile(network).save(library)
            expected = load(library, device="cpu")(x)
            for tactic in wanted:
                try:
                    with options(tactics=[tactic], cache_dir=folder, tuning="wait"):
                        model = load(library, device=device)
                    yield judge(tactic, model, x, expected, probe.tolerance)
                except RuntimeError as error:
                    yield Verdict(tactic, problems=(str(error),))
