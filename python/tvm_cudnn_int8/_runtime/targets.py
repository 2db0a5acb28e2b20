"""Turns the ways that people name a target or a device into TVM's objects."""

from __future__ import annotations

import json
import re
import shlex
import warnings
from typing import Any

import tvm

OLDEST_ARCH = "sm_75"


def _parse_flags(text: str) -> dict[str, Any]:
    """The `cuda -model=t4 -libs=cudnn` spelling, which TVM no longer parses."""
    first, *flags = shlex.split(text) or [""]
    config: dict[str, Any] = {"tag" if "/" in first else "kind": first}
    for flag in flags:
        name, equals, value = flag.lstrip("-").partition("=")
        if not flag.startswith("-") or not equals:
            raise ValueError(f"{flag!r} in the target is not of the form -name=value")
        if name in ("libs", "keys", "mattr"):
            config[name] = value.split(",")
        else:
            config[name] = int(value) if value.isdigit() and name != "model" else value
    return config


def _arch_of_model(model: str) -> str | None:
    for tag in tvm.target.list_tags():
        if tag.startswith("nvidia/") and tag.endswith(f"-{model.lower()}"):
            return str(tvm.target.Target(tag).attrs["arch"])
    return None


def _default_arch(model: str | None) -> str:
    """TVM's own default without a GPU is sm_50, which CUDA 13 rejects."""
    if arch := model and _arch_of_model(model):
        return arch
    gpu = tvm.cuda(0)
    return f"sm_{gpu.compute_version.replace('.', '')}" if gpu.exist else OLDEST_ARCH


def _config_of(target: tvm.target.Target | dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(target, str):
        return json.loads(target) if target.lstrip().startswith("{") else _parse_flags(target)
    return json.loads(str(target)) if isinstance(target, tvm.target.Target) else dict(target)


def names_card(target: tvm.target.Target | dict[str, Any] | str) -> bool:
    config = _config_of(target)
    return "arch" in config or "tag" in config or bool(_arch_of_model(config.get("model", "")))


def architecture_number(arch: str) -> int:
    """90 for "sm_90a"."""
    return int(re.sub(r"\D", "", arch))


def cuda_target(target: tvm.target.Target | dict[str, Any] | str) -> tvm.target.Target:
    """A CUDA target with cuDNN among its libraries."""
    config = _config_of(target)
    if tag := config.pop("tag", None):
        if tag not in tvm.target.list_tags():
            raise ValueError(f"TVM knows no target {tag!r}")
        config = {**json.loads(str(tvm.target.Target(tag))), **config}
        config.pop("tag", None)
        if "jetson" in tag:  # TVM names no host for the older ones
            config.setdefault("host", {"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    if config.get("kind") != "cuda":
        raise ValueError(
            f"the target must be a CUDA one, not {config.get('kind')!r}; "
            'to run on the CPU, ask for device="cpu" (--device cpu)'
        )
    if "arch" not in config:
        config["arch"] = _default_arch(config.get("model"))
    if re.fullmatch(r"sm_([1-5]\d|60)", config["arch"]):
        message = f"{config['arch']} has no int8 instructions: our kernels need sm_61 or later"
        warnings.warn(message, stacklevel=3)
    config["libs"] = sorted({*config.get("libs", ()), "cudnn"})
    return tvm.target.Target(config)


def parse_device(device: str) -> tvm.runtime.Device:
    if device == "cpu":
        return tvm.cpu()
    if match := re.fullmatch(r"cuda(?::(\d+))?", device):
        return tvm.cuda(int(match[1] or 0))
    raise ValueError(f"the device is 'cuda', 'cuda:N' or 'cpu', not {device!r}")
