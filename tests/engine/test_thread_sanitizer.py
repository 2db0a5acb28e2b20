"""The whole runtime under ThreadSanitizer, driven by tests/native/stress_threads.cc."""

import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fake_gpu import PROGRAM, ROOT, STAND_INS, build

HEADERS = "nvidia/cu13", "nvidia/cudnn", "nlohmann_json", "tvm_ffi"
PRECOMPILED = "algorithm cmath functional map memory mutex optional sstream string vector cuda.h"


def generated_source():
    """What the build adds to src/: the kernels as text, and a digest."""
    files = [*ROOT.glob("src/kernels/*/*"), *ROOT.glob("src/program/*.h")]
    texts = "".join(f'{{"{path.name}", R"ci8({path.read_text()})ci8"}},' for path in files)
    return f"""
        #include "jit/revision.h"
        #include "jit/sources.h"
        const char ci8::kSourceDigest[] = "stress";
        const std::vector<ci8::cuda::SourceFile>& ci8::KernelSources() {{
          static const auto* all = new std::vector<cuda::SourceFile>{{{texts}}};
          return *all;
        }}"""


@pytest.mark.slow
def test_calls_swaps_evictions_and_exit_have_no_data_race(tmp_path):
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-fsanitize=thread"]
    site = sysconfig.get_path("platlib")
    flags = [
        "-std=c++17",
        "-g1",
        f"-I{ROOT}/src",
        *(f"-isystem{site}/{h}/include" for h in HEADERS),
    ]
    common = tmp_path / "common.h"
    common.write_text("".join(f"#include <{name}>\n" for name in PRECOMPILED.split()))
    subprocess.run([*compiler, *flags, "-xc++-header", common, "-o", f"{common}.gch"], check=True)
    (tmp_path / "generated.cc").write_text(generated_source())
    ours = [
        p for p in ROOT.glob("src/**/*.cc") if not p.name.startswith(("ffi_", "tvm19_", "cudart"))
    ]
    sources = [*ours, tmp_path / "generated.cc", ROOT / "tests/native/stress_threads.cc"]

    def compile_one(index):
        output = tmp_path / f"{index}.o"
        # The reference picks its code as the program loads, before the sanitizer has started.
        is_plain = sources[index].parent.name == "reference"
        own = ["-fno-sanitize=thread"] if is_plain else ["-include", common]
        subprocess.run([*compiler, *flags, *own, "-c", sources[index], "-o", output], check=True)
        return output

    with ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))) as pool:
        objects = list(pool.map(compile_one, range(len(sources))))
    fakes = [build() / name for name in ("libcuda.so.1", *STAND_INS)]
    program = tmp_path / "stress_threads"
    link = ["-Wl,--no-as-needed", *fakes, f"-Wl,-rpath,{build()}", "-o", program]
    subprocess.run([*compiler, *objects, *link], check=True)
    # Older sanitizers cannot start in an address space that is fully randomized.
    open_program = PROGRAM.with_name("program_v3_open.bin")
    command = ["setarch", "-R", program, PROGRAM, tmp_path / "cache", open_program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "0 wrong; breaches: []; tuned at exit: 0\n"
