"""Tables on a terminal, plain text in a pipe, JSON for scripts and HTML for a browser."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .._support.replacing import replacing


def on_terminal() -> bool:
    return sys.stdout.isatty()


def printable(text: object) -> str:
    """A model's names are its author's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.2f} MB"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" aligns its column to the right."""
    from rich import box, console, table, text

    terminal = on_terminal()
    grid = table.Table(box=box.ROUNDED if terminal else None, pad_edge=terminal)
    for heading in headings:
        is_number = heading.startswith(">")
        grid.add_column(
            heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))
    if terminal:
        console.Console().print(grid)
        return
    unwrapped = console.Console(width=2**16, force_terminal=False, color_system=None)
    with unwrapped.capture() as captured:
        unwrapped.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=percent, megabytes=megabytes)
    page = pages.get_template(template).render(values)
    with replacing(path) as partial:
        partial.write_text(page, "utf-8", "backslashreplace")
    print(f"Wrote {printable(path)}.", file=sys.stderr)
