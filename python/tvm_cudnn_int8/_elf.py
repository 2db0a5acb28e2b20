"""Finds out whether a shared library is whole. The system's loader crashes on one that is not."""

from __future__ import annotations

import mmap
import struct

# The fields of 64-bit ELF that say where things lie.
_HEADER = struct.Struct("<32xQQ6x5H")
_SEGMENT = struct.Struct("<8xQ16xQ")
_SECTION_TYPE = struct.Struct("<4xI")
_STRING_TABLE = 3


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
    return segment_count > 0 and max(ends) <= len(data)
