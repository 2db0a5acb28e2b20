"""A libcuda and an NVRTC that tell their versions and the cards. Other functions do nothing."""

import re
import subprocess
from pathlib import Path

import tvm

from tvm_cudnn_int8._runtime.native import LIBRARY_FOLDER

RUNTIME = LIBRARY_FOLDER / "libtvm_cudnn_int8.so"
SOURCE = """
#include <string.h>
static const int cards[] = {CARDS};
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = sizeof cards / sizeof *cards; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Some Card"); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? cards[device] / 10 : cards[device] % 10;
  return 0;
}
"""
# Symbols that the runtime knows, with the driver that brought each.
LATER = {"cuStreamGetCaptureInfo_v3": 12030, "cuEventElapsedTime_v2": 12080}


def old_driver(folder, version, *architectures):
    """The environment in which a process finds it."""
    users = RUNTIME, Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"
    names = [name for name in _named("cu", *users) if LATER.get(name, 0) <= version]
    cards = ",".join(map(str, architectures))
    _link(folder / "libcuda.so.1", SOURCE, names, f"-DVERSION={version}", f"-DCARDS={cards}")
    return {"LD_LIBRARY_PATH": str(folder)}


def old_nvrtc(folder, minor):
    """The wheel of an NVRTC 12, for a process that starts in `folder`."""
    source = f"int nvrtcVersion(int* a, int* b) {{ *a = 12, *b = {minor}; return 0; }}"
    (folder / "nvidia/cuda_nvrtc/lib").mkdir(parents=True)
    _link(folder / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", source, _named("nvrtc", RUNTIME))


def _named(prefix, *users):
    binaries = b"".join(path.read_bytes() for path in users).decode("latin-1")
    return set(re.findall(rf"\0({prefix}[A-Z]\w+)(?=\0)", binaries, re.ASCII))


def _link(path, source, names, *flags):
    source += "".join(f"int {n}() {{ return 0; }}\n" for n in names if f" {n}(" not in source)
    command = ["cc", "-xc", "-", "-shared", "-fPIC", *flags, "-o", path]
    subprocess.run(command, input=source.encode(), check=True)
