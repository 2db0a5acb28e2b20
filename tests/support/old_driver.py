"""A libcuda that tells its version and names its cards. Its other functions do nothing."""

import re
import subprocess
from pathlib import Path

import tvm

from tvm_cudnn_int8._runtime.native import LIBRARY_FOLDER

SOURCE = """
#include <string.h>
static const int cards[] = {ARCHITECTURES};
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
    users = (
        LIBRARY_FOLDER / "libtvm_cudnn_int8.so",
        Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so",
    )
    binaries = b"".join(path.read_bytes() for path in users)
    names = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", binaries)}
    idle = [name for name in names if f" {name}(" not in SOURCE and LATER.get(name, 0) <= version]
    source = SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    cards = ",".join(map(str, architectures))
    _link(source, folder / "libcuda.so.1", f"-DVERSION={version}", f"-DARCHITECTURES={cards}")
    return {"LD_LIBRARY_PATH": str(folder)}


def old_nvrtc(folder, minor):
    """The wheel of an NVRTC 12 that only tells its version, for a process that starts here."""
    binary = (LIBRARY_FOLDER / "libtvm_cudnn_int8.so").read_bytes()
    names = {name.decode() for name in re.findall(rb"\0(nvrtc[A-Z]\w+)(?=\0)", binary)}
    source = f"int nvrtcVersion(int* a, int* b) {{ *a = 12, *b = {minor}; return 0; }}"
    source += "".join(f"int {name}() {{ return 0; }}\n" for name in names - {"nvrtcVersion"})
    (folder / "nvidia/cuda_nvrtc/lib").mkdir(parents=True)
    _link(source, folder / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")


def _link(source, path, *flags):
    command = ["cc", "-xc", "-", "-shared", "-fPIC", *flags, "-o", path]
    subprocess.run(command, input=source.encode(), check=True)
