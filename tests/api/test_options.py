"""An option and its environment variable have one parser, so they mean the same."""

import pytest

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._runtime.ffi import executor_in_force


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("executor", "gpu", "'cuda' or 'reference', not 'gpu'"), ("tactics", "mma, magic", "'magic'")],
)
def test_a_mistake_reads_the_same_by_both_ways(name, value, message, monkeypatch):
    with pytest.raises(ValueError, match=message) as given, ci8.options(**{name: value}):
        executor_in_force()
    monkeypatch.setenv(f"TVM_CUDNN_INT8_{name.upper()}", value)
    with pytest.raises(ValueError) as from_environment:
        executor_in_force()
    assert str(given.value) == str(from_environment.value)


def test_an_option_overrides_its_variable(monkeypatch):
    monkeypatch.delenv("TVM_CUDNN_INT8_EXECUTOR", raising=False)
    assert executor_in_force() is None
    monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    assert executor_in_force() == "reference"
    with ci8.options(executor="cuda", tactics="mma,direct"):
        assert executor_in_force() == "cuda"
