"""Programs that PyTorch exported and PT2E quantized, against PyTorch's own results."""

import pytest

import tvm_cudnn_int8 as ci8
from support import produced
from support.commands import command_runner

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    yield from produced.made_by("make_torch_files.py", ["torch", "torchao", "onnxscript"], folder)


@pytest.mark.parametrize(
    "name", ["post_training.pt2", pytest.param("trained_7_bits.pt2", marks=pytest.mark.slow)]
)
def test_quantized_programs(files, name):
    (errors,) = produced.run_offloaded(files / name)
    assert errors.max() < 1 and errors.mean() < 0.1
    assert ci8.compile(files / name, device="cpu").report.float_products == 0


def test_commands(files, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli = command_runner(capsys)
    produced.assert_commands_run(cli, files / "post_training.pt2", 1)
    produced.assert_commands_quantize(cli, files / "float.pt2")


def test_a_checkpoint_is_told_from_a_program(files):
    with pytest.raises(ValueError, match=r"torch\.export\.save"):
        ci8.compile(files / "checkpoint.pt")
