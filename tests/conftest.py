import ctypes
import functools
import os
from pathlib import Path

import pytest

from tvm_cudnn_int8._plugin import tvm_has_relay

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
# Most tests look at what the tuner chose, or force its choice.
os.environ.setdefault("TVM_CUDNN_INT8_TUNING", "wait")
os.environ.setdefault("TOPHUB_LOCATION", "NONE")  # no test downloads tuning logs
pytest.register_assert_rewrite("support.running", "building")

# Each suite runs in the environment that has its TVM.
collect_ignore = [path.name for path in Path(__file__).parent.glob("*/") if path.name != "relay"]
if not tvm_has_relay():
    collect_ignore = ["relay"]


@functools.cache
def has_gpu():
    if not tvm_has_relay():
        import tvm

        return tvm.cuda(0).exist
    try:  # regions reach the GPU even from a TVM that was built without CUDA
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the tests that find no GPU")
    parser.addoption("--arm-tvm", type=Path, help="a folder with TVM's wheels for aarch64")
    parser.addoption("--tuning-cache", type=Path, help="keep the tuner's choices here between runs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("no GPU", pytrace=False)
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Tests neither read nor fill the user's cache."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent  # the workers share one
    folder = pytestconfig.getoption("--tuning-cache") or run_folder / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_CUDNN_INT8_CACHE_DIR", str(folder.resolve()))
        yield


@pytest.fixture
def gpu_is_present():
    return has_gpu()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
