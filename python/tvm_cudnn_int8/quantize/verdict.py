"""The figures that `quantize` leaves in its result, and what it says of them."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

ACCURACY_KEY = "tvm_cudnn_int8.accuracy"
_SUGGESTED_LAYERS = 5
_SUGGESTED_HARM = 0.8  # of the outputs' squared error


class AccuracyWarning(UserWarning):
    """A quantized model is far from the float one, or its samples look wrong."""


def accuracy_of(model: str | os.PathLike[str] | onnx.ModelProto) -> dict[str, Any]:
    """What `quantize` measured of a model that it made: the "accuracy" of `quantize --json`."""
    from ..importers import read_model

    proto = read_model(model, None) if isinstance(model, str | os.PathLike) else model
    for entry in proto.metadata_props:
        if entry.key == ACCURACY_KEY:
            return json.loads(entry.value)
    raise ValueError("the model holds no figures, since this version's `quantize` did not make it")


def most_harmful(effects: Mapping[str, float]) -> list[str]:
    """The few layers that cause most of the outputs' error."""
    left = _SUGGESTED_HARM * sum(effect**2 for effect in effects.values())
    chosen = []
    for name in sorted(effects, key=lambda name: -effects[name])[:_SUGGESTED_LAYERS]:
        if left > 0:
            chosen.append(name)
            left -= effects[name] ** 2
    return chosen


def float16_flag(names: Iterable[str]) -> str:
    """To paste into a shell. A name that starts with a dash would be read as a flag."""
    names = list(names)
    if any(name.startswith("-") for name in names):
        return shlex.join(f"--float16={name}" for name in names)
    return shlex.join(["--float16", *names])


def describe_samples(accuracy: Mapping[str, Any]) -> str:
    count = accuracy["samples"]
    which = "held back from calibration" if accuracy["held_back"] else "used for calibration"
    return f"{count} sample{'s' * (count != 1)} {which}"


def shortfall(
    accuracy: Mapping[str, Any], figure: float, poor: Sequence[str], float16: Sequence[str]
) -> str | None:
    """The warning, if one is due. `poor` describes outputs, and `float16` is what to try."""
    if accuracy["target_met"] is False:
        return (
            f"the target of {accuracy['target']:g} was not reached, even with every layer in "
            f"float16. The result is the closest mix that was tried, with {figure:.4f} on "
            f"{describe_samples(accuracy)}"
        )
    if not poor:
        return None
    layers = f"; or keep the most harmful layers in float16: {float16_flag(float16)}"
    return (
        f"the quantized model is far from the float one. On {describe_samples(accuracy)}, "
        f"{'; '.join(poor)}. Check that the samples are preprocessed as in training, and give "
        f"100 or more; or state what to reach, such as --target 0.99{layers if float16 else ''}"
    )
