"""A libcuda that tells its version and names one card. Its other functions do nothing."""

import re
import subprocess
from pathlib import Path

import tvm

from tvm_cudnn_int8._runtime.native import LIBRARY_FOLDER

SOURCE = """
#include <string.h>
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Some Card"); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? ARCHITECTURE / 10 : ARCHITECTURE % 10;
  return 0;
}
"""
# Symbols that the runtime knows, with the driver that brought each.
LATER = {"cuStreamGetCaptureInfo_v3": 12030, "cuEventElapsedTime_v2": 12080}


def old_driver(folder, version, architecture):
    """The environment in which a process finds it."""
    users = (
        LIBRARY_FOLDER / "libtvm_cudnn_int8.so",
        Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so",
    )
    binaries = b"".join(path.read_bytes() for path in users)
    names = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", binaries)}
    idle = [name for name in names if f" {name}(" not in SOURCE and LATER.get(name, 0) <= version]
    source = SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    flags = ["-shared", "-fPIC", f"-DVERSION={version}", f"-DARCHITECTURE={architecture}"]
    command = ["cc", "-xc", "-", *flags, "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
