"""Many threads compile on several copies of the real NVRTC."""

from support.processes import run_python

# Loaded before the threads start: loading rewrites the environment, which NVRTC reads.
SETUP = """
        import sys
        sys.modules["torch"] = None  # tvm-ffi would import it, which takes seconds
        from concurrent.futures import ThreadPoolExecutor
        import numpy
        from support.programs import Layers
        from tvm_cudnn_int8._runtime.native import query
        layers = Layers()
        layers.output(layers.input(numpy.zeros((1, 64, 32), numpy.float32)))
        program = layers.load()

        def compile_kernels(architecture):
            return query(program, "compile_kernels", 1, architecture, 1)
"""


def test_copies_compile_alike_and_share_their_code(tmp_path):
    code = """
        import os

        def copies():
            names = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
            return [os.stat(name) for name in names if "library copy" in os.path.realpath(name)]

        alone = compile_kernels(90)
        assert alone[0]["registers"] > 0 and not copies()
        with ThreadPoolExecutor(20) as pool:
            assert list(pool.map(compile_kernels, [90] * 20)) == [alone] * 20
        assert 1 <= len(copies()) <= 3
        assert all(512 * copy.st_blocks < copy.st_size / 8 for copy in copies())
    """
    run_python(SETUP + code, tmp_path)


def test_copies_leave_the_signal_handlers_and_the_stack_limit_alone(tmp_path):
    """sm_61 takes CUDA 12's NVRTC, which like 13.0's handles signals as it first compiles."""
    code = """
        import ctypes, resource, signal

        def state():
            found = [resource.getrlimit(resource.RLIMIT_STACK)]
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGXFSZ):
                action = (ctypes.c_uint64 * 19)()
                ctypes.CDLL(None).sigaction(number, None, action)
                found.append((action[0], action[17] & 0x10000004))  # SA_RESTART and SA_SIGINFO
            return found

        before = state()
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(compile_kernels, [61] * 20))
        assert state() == before, (before, state())
    """
    run_python(SETUP + code, tmp_path)
