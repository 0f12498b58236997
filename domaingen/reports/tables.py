"""A table of text, whose first row is its header, as plain text, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Sequence

Grid = Sequence[Sequence[str]]

LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "\n": " ",
}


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


def latex_text(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in text).replace("--", "-{}-")


def as_latex(grid: Grid) -> str:
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in grid)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])
