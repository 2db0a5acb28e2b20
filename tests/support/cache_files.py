"""The cache's files, as docs/program-format.md describes them."""

import json
import zlib


def entries(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("v1/[0-9a-f]*")}


def digest(data):
    fnv = 0xCBF29CE484222325
    for byte in data:
        fnv = (fnv ^ byte) * 0x100000001B3 % 2**64
    return f"{fnv:016x}{zlib.crc32(data):08x}"


def plant(folder, key, value):
    """Writes an entry as `cache import` would."""
    (folder / "v1").mkdir(0o700, exist_ok=True)
    path = folder / "v1" / digest(key.encode())
    path.unlink(missing_ok=True)
    path.write_bytes(f"{digest(key.encode() + value)}\n".encode() + value)
    path.chmod(0o644)
    return path


def saved_outcomes(folder):
    """Those of every choice in the cache."""
    values = (path.read_bytes().partition(b"\n")[2] for path in entries(folder))
    return [outcome for value in values if value.startswith(b"[{") for outcome in json.loads(value)]
