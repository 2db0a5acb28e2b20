"""Export the tuning cache, or import one, so that a new host starts warm."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._tools.cache_files import export_cache, import_cache
from . import common
from .output import print_json, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("export", "import"))
    parser.add_argument("archive", type=Path, metavar="FILE.zip")
    parser.add_argument(
        "--cache-dir", type=Path, metavar="FOLDER", help="in place of the one that `doctor` shows"
    )
    common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from .._runtime import ffi

    folder = arguments.cache_dir or ffi.environment()["cache"]
    if not folder:
        raise ValueError("there is no home folder to keep a cache in: give --cache-dir")
    if arguments.action == "export":
        count = export_cache(Path(folder), arguments.archive)
        message = f"Wrote {count} entries from {folder} to {arguments.archive}."
    else:
        count = import_cache(arguments.archive, Path(folder))
        message = f"Added {count} entries to {folder}."
    if arguments.json:
        print_json({"entries": count, "cache_dir": str(folder)})
    else:
        say(message)
