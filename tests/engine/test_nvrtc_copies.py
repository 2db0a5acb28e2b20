"""Many threads compile on several copies of the real NVRTC."""

from support.processes import run_python


def test_copies_compile_alike_and_share_their_code(tmp_path):
    code = """
        import os, sys
        sys.modules["torch"] = None  # tvm-ffi would import it, which takes seconds
        from concurrent.futures import ThreadPoolExecutor
        import numpy
        from support.programs import Layers
        layers = Layers()
        layers.output(layers.input(numpy.zeros((1, 64, 32), numpy.float32)))

        def copies():
            names = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
            return [os.stat(name) for name in names if "library copy" in os.path.realpath(name)]

        alone = layers.compile_kernels(90)
        assert alone[0]["registers"] > 0 and not copies()
        with ThreadPoolExecutor(20) as pool:
            assert list(pool.map(layers.compile_kernels, [90] * 20)) == [alone] * 20
        assert 1 <= len(copies()) <= 3
        assert all(512 * copy.st_blocks < copy.st_size / 8 for copy in copies())
    """
    run_python(code, tmp_path)
