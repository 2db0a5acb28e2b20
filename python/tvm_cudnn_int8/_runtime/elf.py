"""Finds out whether a shared library is whole. The system's loader crashes on one that is not."""

from __future__ import annotations

import mmap
import struct
import zlib
from pathlib import Path

# The fields of 64-bit ELF that say where things lie.
_HEADER = struct.Struct("<32xQQ6x5H")
_SEGMENT = struct.Struct("<8xQ16xQ")
_SECTION_TYPE = struct.Struct("<4xI")
_STRING_TABLE = 3
_SECTIONS_FIELD = 40
# A mark, the file's size, and the checksum of all the file but this.
_SEAL = struct.Struct("<8sQQ")
_MARK = b"CI8 SEAL"


def _checksum(data: bytearray | mmap.mmap, sections: int) -> int:
    with memoryview(data) as view:
        return zlib.crc32(view[sections:], zlib.crc32(view[: sections - _SEAL.size]))


def seal(library: Path) -> None:
    """Appends a checksum, and then the section table again, so that it still ends the file."""
    data = bytearray(library.read_bytes())
    _, sections, _, _, section_size, section_count, _ = _HEADER.unpack_from(data)
    table = data[sections : sections + section_count * section_size]
    data += bytes(-len(data) % 8 + _SEAL.size)
    sections = len(data)
    data += table
    struct.pack_into("<Q", data, _SECTIONS_FIELD, sections)
    _SEAL.pack_into(data, sections - _SEAL.size, _MARK, len(data), _checksum(data, sections))
    library.write_bytes(data)


def _breaks_seal(data: mmap.mmap, sections: int) -> bool:
    """TVM's own export writes none, and tools such as strip drop it or change the size."""
    mark, size, checksum = _SEAL.unpack_from(data, max(sections - _SEAL.size, 0))
    return (mark, size) == (_MARK, len(data)) and checksum != _checksum(data, sections)


def is_whole(data: mmap.mmap) -> bool:
    try:
        segments, sections, *sizes_and_counts, names = _HEADER.unpack_from(data)
        segment_size, segment_count, section_size, section_count = sizes_and_counts
        ends = [sections + section_count * section_size]
        for index in range(segment_count):
            ends.append(sum(_SEGMENT.unpack_from(data, segments + index * segment_size)))
        # Some copiers size the file first. The section table comes last, so it is then zeros.
        if section_count:
            (kind,) = _SECTION_TYPE.unpack_from(data, sections + names * section_size)
            if kind != _STRING_TABLE:
                return False
    except (struct.error, OverflowError):
        return False
    return segment_count > 0 and max(ends) <= len(data) and not _breaks_seal(data, sections)
