"""No write destroys an older file, or leaves anything behind."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import child_environment
from tvm_cudnn_int8._support.replacing import replacing


def write(path, text="new"):
    with replacing(path) as partial:
        partial.write_text(text)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_still_ends_the_process_and_leaves_nothing(old, number):
    code = f"""
import signal
from tvm_cudnn_int8._support.replacing import replacing
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a shell may have had them ignored
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing("file") as partial:
    partial.write_text("half")
    signal.raise_signal({int(number)})
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=old.parent, env=child_environment(), capture_output=True)
    assert done.returncode == -number
    assert (os.listdir(old.parent), old.read_text()) == (["file"], "old")


def test_a_program_keeps_its_own_handler(old):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with replacing(old) as partial:
            signal.raise_signal(signal.SIGTERM)
            partial.write_text("new")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (received, old.read_text()) == ([signal.SIGTERM], "new")
    write(old)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_link_and_the_permissions_stay(old, tmp_path):
    old.chmod(0o600)
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (old.read_text(), old.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_read_only_file_is_refused(old, monkeypatch):
    old.chmod(0o444)
    if os.geteuid() == 0:  # who may write anything
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & 0o200)
    with pytest.raises(PermissionError, match="file is read-only"):
        write(old)
    assert old.read_text() == "old"


def test_a_pipe_is_written_to_and_not_replaced_from_any_thread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with ThreadPoolExecutor() as pool:
        pool.submit(write, tmp_path / "pipe").result()
    assert os.read(reader, 9) == b"new" and (tmp_path / "pipe").is_fifo()
    os.close(reader)
