"""Turns the cells of a table into the names of classes, domains and groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from domaingen.data.folders import fold, normal
from domaingen.errors import UserError, note
from domaingen.storage import Table

# What spreadsheets, R, pandas and SQL write for a missing value or a failed formula, in lower case.
MISSING = re.compile(r"|<?na>?|n/a|n\.a\.|nan|null|\\n|#.*[!?]|#n/?[abdv]|##+|err:\d+")
PLACEHOLDERS = ("-", "?")
WITH_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,. '])\d{3}(\1\d{3})*")
WITH_EXPONENT = re.compile(r"[+-]?\d([.,]\d+)?[eE][+-]\d\d")  # as NumPy's savetxt writes any number
PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
STRAY_SHARE = 0.25  # a spelling that is at most this common, next to the usual one, is a slip
BINARY = {"1": True, "true": True, "0": False, "false": False, "": False}

Cells = dict[int, str]  # one column, by line number


@lru_cache(4096)
def tidy(cell: str) -> str:
    """Removes extra spaces, and the decimals that a spreadsheet gives to a whole number: 3.0 becomes 3."""
    text = normal(" ".join(cell.replace("\0", " ").split()))
    if WITH_EXPONENT.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    if WITH_THOUSANDS.fullmatch(text):
        return text
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", text)


@lru_cache(4096)
def meaning(name: str) -> str:
    """Is the same for all spellings of one word or one number."""
    if WITH_THOUSANDS.fullmatch(name):
        name = re.sub(r"[,. ']", "", name)
    if not PLAIN_NUMBER.fullmatch(name):
        return fold(name)
    number = f"{Decimal(name.replace(',', '.')):f}"
    return number.rstrip("0").rstrip(".") if "." in number else number


def is_missing(cell: str) -> bool:
    return bool(MISSING.fullmatch(fold(cell))) or cell in PLACEHOLDERS


def required_cells(table: Table, column: str) -> Cells:
    """The tidied cells of a column in which every row needs a value."""
    cells = {line: tidy(row[column]) for line, row in table.rows.items()}
    names = set(cells.values())
    missing = set(filter(is_missing, names))
    if any(name.startswith("+") for name in names):  # then a minus sign is a grade too
        missing.discard("-")
    for line, cell in cells.items():
        if cell in missing:
            problem = f"holds '{cell}', which stands for a missing value" if cell else "has no value"
            raise UserError(f"{table.path}, line {line}: '{column}' {problem}. Fill it in, or remove the row.")
    return cells


def group_of(cell: str) -> str:
    """Images whose group is not known are not one group."""
    name = tidy(cell)
    return "" if is_missing(name) or fold(name) in ("none", "unknown") else meaning(name)


def in_one_spelling(table: Table, cells: Cells, domains: Cells) -> Cells:
    """Gives each name its commonest spelling. Single letters keep their case, so `A` and `a` stay apart."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    within_domain: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for line, name in cells.items():
        key = name if len(name) == 1 and name.isalpha() else meaning(name)
        spellings[key][name] += 1
        within_domain[key, domains.get(line, "")][name] += 1

    for (key, _), counts in within_domain.items():
        most, *rarer = sorted(counts.values(), reverse=True)
        is_a_slip = all(count <= max(1, STRAY_SHARE * most) for count in rarer)
        if not is_a_slip and not PLAIN_NUMBER.fullmatch(key):
            raise UserError(
                f"{table.path} often has each of {quoted(sorted(counts))}, which differ only in letter case. If they "
                "mean the same, spell them alike; if not, give them names that differ in more."
            )
    usual: dict[str, str] = {}
    for counts in spellings.values():
        commonest, *others = sorted(counts, key=lambda name: (counts[name], name), reverse=True)
        usual |= dict.fromkeys(counts, commonest)
        if others:
            note(f"note: {table.path}: reading {quoted(others)} as '{commonest}'")
    return {line: usual[name] for line, name in cells.items()}


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def refuse_several_labels(table: Table, labels: Cells) -> None:
    """A cell holds several labels if its parts are labels of their own."""
    known = set(map(fold, labels.values()))

    def parts_are_labels(label: str, separator: str) -> list[bool]:
        parts = re.split(separator, fold(label).strip("[]()"))
        return [part.strip("'\" ") in known for part in parts] if len(parts) > 1 else [False]

    first_line = {label: line for line, label in reversed(labels.items())}
    listed = [name for name in first_line if any(parts_are_labels(name, r"[|;]")) or all(parts_are_labels(name, ","))]
    # One such phrase may be a name, as `hot dog` is beside `hot` and `dog`.
    phrases = [name for name in first_line if all(parts_are_labels(name, r"\s*[/+&]\s*|\s+"))]
    # A list that Python or JSON has printed.
    printed = [name for name in first_line if re.fullmatch(r"\[\s*(['\"].*['\"]\s*,.*|\d+\s*,\s*\d+\s*,.*)\]", name)]
    several = listed + printed + (phrases if len(phrases) > 1 else [])
    if several:
        label = min(several, key=first_line.__getitem__)
        raise UserError(
            f"{table.path}, line {first_line[label]}: '{label}' holds several labels, and an image has one class here. "
            "Keep one, or join the words with underscores if the combination is a class of its own."
        )


def one_hot_columns(table: Table, taken: Iterable[str]) -> list[str]:
    """The columns of 0 and 1, if there are several and most rows have a single 1 in them. A stray cell is allowed."""

    def is_binary(column: str) -> bool:
        counts = Counter(table.column(column))
        strays = sum(count for cell, count in counts.items() if as_tick(cell) is None)
        return strays <= max(1, len(table.rows) / 50) and 2 * strays < len(table.rows)

    columns = [name for name in table.titles if name and name not in taken and is_binary(name)]
    single = sum(len(ticked(row, columns)) == 1 for row in table.rows.values())
    return columns if len(columns) > 1 and 2 * single > len(table.rows) else []


def as_tick(cell: str) -> bool | None:
    return BINARY.get(fold(tidy(cell)))


def ticked(row: dict[str, str], columns: list[str]) -> list[str]:
    return [name for name in columns if as_tick(row[name])]


def one_hot_labels(table: Table, columns: list[str]) -> Cells:
    labels = {}
    for line, row in table.rows.items():
        for name in columns:
            if as_tick(row[name]) is None:
                raise UserError(f"{table.path}, line {line}: '{name}' holds '{row[name]}'. Correct it to 0 or 1.")
        classes = [tidy(table.titles[name]) for name in ticked(row, columns)]
        if len(classes) != 1:
            raise UserError(
                f"{table.path}, line {line}: there is a 1 under {quoted(classes) or 'no class'}, and an image has one "
                "class here. Correct or remove the row, or name a column of classes with --label-column."
            )
        labels[line] = classes[0]
    return labels
