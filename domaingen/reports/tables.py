"""A table of text, whose first row is its header, as plain text and Markdown."""

import re
import unicodedata
from collections.abc import Sequence

Grid = Sequence[Sequence[str]]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_text(grid: Grid) -> str:
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    rows = [grid[0], ["-" * width for width in widths], *grid[1:]]
    padded = ([cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text.replace("\n", " "))


def as_markdown(grid: Grid) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in grid)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
