"""The cache's files under concurrent writers, kills, damage and a full disk."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.processes import run_python

pytestmark = pytest.mark.xdist_group("disk_cache")
ROOT = Path(__file__).parents[2]
MEGABYTE = 2**20


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    sources = ["tests/native/cache_shim.cc", "src/jit/disk_cache.cc", "src/support/checksum.cc"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Isrc", "-o", library]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources], cwd=ROOT, check=True)
    return library


class Cache:
    def __init__(self, shim, folder):
        self.library, self.folder = ctypes.CDLL(str(shim)), folder
        self.prelude = f"""if True:
            import ctypes, signal
            from resource import *
            put = lambda key, value: ctypes.CDLL("{shim}").Put(b"{folder}", key, value)
        """

    def put(self, key, value):
        self.library.Put(bytes(self.folder), key, value)

    def get(self, key):
        buffer = ctypes.create_string_buffer(MEGABYTE)
        size = self.library.Get(bytes(self.folder), key, buffer)
        return None if size < 0 else buffer.raw[:size]

    def files(self):
        return sorted(path for path in self.folder.glob("v1/*") if path.name != "only-new-entries")


@pytest.fixture
def cache(shim, tmp_path):
    return Cache(shim, tmp_path / "cache")


def test_eight_processes_fill_it_at_once(cache, tmp_path):
    def fill(writer):
        code = f"for i in range(200): put(b'%d' % (i % 4), b'{writer}' * 50_000)"
        run_python(f"{cache.prelude}\n{code}", tmp_path)

    whole = {str(writer).encode() * 50_000 for writer in range(8)}
    cache.put(b"0", min(whole))
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(fill, writer) for writer in range(8)]
        while not all(writer.done() for writer in writers):
            assert cache.get(b"0") in whole
    assert [writer.result() for writer in writers] == [None] * 8
    assert len(cache.files()) == 4 and all(cache.get(b"%d" % i) in whole for i in range(4))


def test_write_that_is_cut_short_keeps_the_old_value(cache, tmp_path):
    cache.put(b"key", b"old")
    limit = "setrlimit(RLIMIT_FSIZE, (1000, 1000))"
    run_python(f"{cache.prelude}\n{limit}; put(b'key', b'x' * 5000)", tmp_path)
    assert cache.get(b"key") == b"old" and len(cache.files()) == 1


def test_writer_killed_in_mid_write_does_no_harm(cache):
    cache.put(b"key", b"old")
    no_room = "setrlimit(RLIMIT_FSIZE, (0, 0)); setrlimit(RLIMIT_CORE, (0, 0))"
    fatal = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    code = f"{cache.prelude}\n{fatal}; {no_room}; put(b'key', b'new')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert cache.get(b"key") == b"old"
    cache.put(b"key", b"new")
    assert cache.get(b"key") == b"new"


def test_damaged_or_misnamed_entries_are_misses(cache):
    cache.put(b"first", b"value")
    (path,) = cache.files()
    good = path.read_bytes()
    for bad in (
        b"",
        good[:-1],
        good + b"!",
        good.replace(b"value", b"valve"),
        good.replace(b"\n", b" "),
    ):
        path.write_bytes(bad)
        assert cache.get(b"first") is None
    cache.put(b"second", b"value")
    path.write_bytes(next(other for other in cache.files() if other != path).read_bytes())
    assert cache.get(b"first") is None


def test_it_is_private_and_not_trusted_otherwise(cache):
    cache.put(b"key", b"value")
    (path,) = cache.files()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    path.parent.chmod(0o777)
    cache.put(b"other", b"value")
    assert cache.get(b"key") is None and cache.files() == [path]


def test_a_turn_to_time_waits_for_the_one_before(cache):
    def take_turn(waiting, holding):
        callback = ctypes.CFUNCTYPE(None)
        cache.library.TakeTurn(bytes(cache.folder), callback(waiting), callback(holding))

    def hold_until_another_waits():
        second.start()
        events.append(("first", has_waited.wait(60)))

    cache.put(b"key", b"value")
    events, has_waited = [], threading.Event()
    second = threading.Thread(
        target=take_turn, args=(has_waited.set, lambda: events.append("second"))
    )
    take_turn(lambda: events.append("first waited"), hold_until_another_waits)
    second.join()
    assert events == [("first", True), "second"]


def test_trimming_removes_the_oldest(cache):
    for age, key in enumerate((b"old", b"middle", b"new")):
        before = set(cache.files())
        cache.put(key, b"x" * 1000)
        (path,) = set(cache.files()) - before
        os.utime(path, (age, age))
    cache.library.Trim(bytes(cache.folder), ctypes.c_long(2500))
    assert [cache.get(key) is not None for key in (b"old", b"middle", b"new")] == [
        False,
        True,
        True,
    ]
