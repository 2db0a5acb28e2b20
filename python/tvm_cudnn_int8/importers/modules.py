"""Live PyTorch modules. Nothing here imports PyTorch unless it is given one."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._data.onnx_file import describe_inputs
from .._data.photo_settings import PHOTOS_KEY, spelled_out
from .._data.structure import STRUCTURE_KEY

if TYPE_CHECKING:
    import onnx


def is_module(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def exported(
    model: Any, example_inputs: Any, input_shapes: Mapping[str, Sequence[Any]] | None
) -> Any:
    """A module as an ONNX model, and any other model as it is."""
    if not is_module(model):
        if example_inputs is not None:
            raise ValueError("example_inputs applies only to a PyTorch module")
        return model
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise ImportError(
            "a PyTorch module needs onnxscript: in the source folder, run pip install '.[torch]'"
        ) from None
    from .torch_export import export_module

    if example_inputs is None and (size := _timm_config(model).get("input_size")):
        example_inputs = next(model.parameters()).new_zeros(2, *size)
    network = export_module(model, example_inputs, input_shapes or {})
    if settings := _timm_settings(model, describe_inputs(network)[0].shape):
        network.metadata_props.add(key=PHOTOS_KEY, value=json.dumps(spelled_out(settings)))
    return network


def examples_among(calibration: Any) -> Any:
    """A few samples, if they are arrays."""
    if isinstance(calibration, Mapping):
        examples = {name: examples_among(samples) for name, samples in calibration.items()}
        return None if any(one is None for one in examples.values()) else examples
    return calibration[:2] if getattr(calibration, "ndim", 0) else None


def _timm_config(model: Any) -> Mapping[str, Any]:
    config = getattr(model, "pretrained_cfg", None)
    return config if isinstance(config, Mapping) else {}


def _timm_settings(model: Any, shape: Sequence[int | str] | None) -> dict[str, Any]:
    """How a timm model's photos were prepared, for an input of that shape."""
    config, sizes = _timm_config(model), [n for n in (shape or ())[2:] if isinstance(n, int)]
    settings = {
        name: config[name] for name in ("mean", "std") if len(config.get(name, ())) in (1, 3)
    }
    if config.get("crop_mode") == "squash":
        settings["resize"] = "stretch"
    elif len(sizes) == 2 and 0 < (config.get("crop_pct") or 0) <= 1:
        settings["resize"] = int(min(sizes) / config["crop_pct"])
    return settings


def recorded_structure(model: onnx.ModelProto) -> Any:
    """How its module nested the outputs. None if it had none, or they were edited since."""
    text = next((entry.value for entry in model.metadata_props if entry.key == STRUCTURE_KEY), "{}")
    record = json.loads(text)
    is_current = record.get("outputs") == [output.name for output in model.graph.output]
    return record["structure"] if is_current else None
