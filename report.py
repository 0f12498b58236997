"""Turns finished runs into one CSV, tables (text, CSV, Markdown, LaTeX) and figures.

python report.py runs
"""

from pathlib import Path

from domaingen.cli import command_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument(
        "places",
        nargs="*",
        type=Path,
        metavar="RUNS_DIR",
        help="Read the runs in these folders or runs.csv files. The default is runs.",
    )
    parser.add_argument("--out", type=Path, help="Write here. The default is report, inside the first folder of runs.")
    parser.add_argument("--no-figures", dest="figures", action="store_false", help="Write the tables only.")
    arguments = parser.parse_args()

import re
from collections.abc import Collection, Sequence

import train_baselines as train_baselines  # tables need every method's name and baselines
from domaingen.errors import UserError, clear_errors
from domaingen.options import DOMAINBED
from domaingen.reports.across import across_datasets
from domaingen.reports.comparison import Comparison, compare
from domaingen.reports.records import read_records, write_records
from domaingen.reports.tables import Table, as_latex, as_markdown, as_text, markdown_text
from domaingen.storage import exclusive, slug, write_csv, write_text


def write_tables(tables: list[Table], folder: Path, remark: str = "") -> str:
    """Writes them in each format, and returns the plain text."""
    folder.mkdir(exist_ok=True)
    text = "\n\n".join(f"{table.caption}\n\n{as_text(table.grid())}" for table in tables) + remark
    write_text(folder / "table.txt", text + "\n")
    markdown = (f"{markdown_text(table.caption)}\n\n{as_markdown(table.grid())}\n" for table in tables)
    write_text(folder / "table.md", "\n".join(markdown))
    name = re.sub(r"[^a-zA-Z0-9]+", "-", folder.name).strip("-")
    write_text(folder / "table.tex", "\n".join(as_latex(table, f"tab:{name}-{table.key}") for table in tables))
    return text


def report_on(comparison: Comparison, folder: Path, figures: bool) -> str:
    mixed = "; ".join(comparison.mixed_code())
    remark = f"\n\nThe code changed between the runs of: {mixed}. Run their sweep again." if mixed else ""
    text = write_tables(comparison.tables(), folder, remark)
    write_csv(folder / "table.csv", comparison.long_form())
    if figures:
        from domaingen.reports.figures import draw_figures  # slow to import

        draw_figures(comparison, folder)
    return text


def report(places: Sequence[Path], out: Path, figures: bool = True, show: Collection[str] | None = None) -> str:
    """Writes everything under `out` and returns the tables; with `show`, only those that hold one of those runs."""
    for place in places:
        if not place.exists():
            raise UserError(f"there is no {place}. Give the --out folder of some runs, or a runs.csv.")
    kept = out / "runs.csv"
    texts = []
    with exclusive(out):
        records = read_records([kept, *places] if kept.exists() else places)
        write_records(kept, records)
        comparisons = compare(records)
        shown = [it for it in comparisons if show is None or any(record.name in show for record in it.records)]
        for comparison in shown:
            folder = out / f"{slug(comparison.dataset)}-{comparison.data_hash[:6]}"
            texts.append(report_on(comparison, folder, figures))
        across = across_datasets(comparisons)
        if across and across_datasets(shown):
            texts.append(write_tables([across], out / DOMAINBED))
    return "\n\n".join([*texts, f"{len(records)} run(s) in {kept}, with the tables beside it"])


if __name__ == "__main__":
    given = arguments.places or [Path("runs")]
    first_folder = next(filter(Path.is_dir, given), Path("runs"))
    with clear_errors():
        print(report(given, arguments.out or first_folder / "report", arguments.figures))
