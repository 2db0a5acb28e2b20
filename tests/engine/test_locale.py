"""Up to 12.6.0, NVRTC leaves its thread in the C locale, where Python reads files as ASCII."""

import pytest

from support.fake_gpu import stages
from support.processes import run_python

LC_GLOBAL_LOCALE = -1  # what every thread starts in


@pytest.mark.xdist_group("fake_gpu")
@pytest.mark.parametrize("tactic", ["mma", "cudnn"])
def test_a_first_call_leaves_its_threads_locale_alone(gpu, tactic):
    model = gpu.load(tactics=[tactic])
    assert gpu.run(model, 1, device=1) == 1
    assert stages(gpu, model)["t22"]["tactic"] == tactic
    assert gpu.thread_locale() == LC_GLOBAL_LOCALE


def test_so_do_the_kernels_that_tvm_compiles_even_if_they_fail(tmp_path):
    code = """
        import ctypes, locale, sys
        sys.modules["torch"] = None  # tvm-ffi would import it, which takes seconds
        from cuda.bindings import nvrtc
        from tvm.support import nvcc
        libc, stock, results = ctypes.CDLL(None), nvrtc.nvrtcCompileProgram, []
        libc.newlocale.restype = ctypes.c_void_p

        def compile_as_12_4(*arguments):
            libc.uselocale(ctypes.c_void_p(libc.newlocale(1, b"C", None)))
            assert locale.nl_langinfo(locale.CODESET) != "UTF-8"
            results.append(stock(*arguments))
            return results[-1]

        nvrtc.nvrtcCompileProgram = compile_as_12_4
        for body in ("", "nonsense"):
            try:
                nvcc.compile_cuda(f"__global__ void k() {{ {body} }}", "cubin", "sm_80")
            except RuntimeError:
                pass
            print(results.pop()[0].name, locale.nl_langinfo(locale.CODESET))
    """
    printed = run_python(code, tmp_path, LC_ALL="C.UTF-8").splitlines()
    assert printed == ["NVRTC_SUCCESS UTF-8", "NVRTC_ERROR_COMPILATION UTF-8"]
