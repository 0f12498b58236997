"""`datasets.py check`: what a dataset holds and what is wrong with it, before any training."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from domaingen.data.domains import Dataset, Domain
from domaingen.data.folders import LAYOUT, fold
from domaingen.data.images import Decoded, decode_all
from domaingen.data.tasks import (
    class_gaps,
    class_namer,
    content_problems,
    in_class_order,
    unreadable_files,
    unreadable_message,
)
from domaingen.errors import UserError
from domaingen.options import Options
from domaingen.reports.plotting import contact_sheet, save_figure
from domaingen.reports.tables import as_text
from domaingen.storage import slug

SHEET_CLASSES, SHEET_DOMAINS, SHEET_SIDE = 16, 12, 80


def repeated_images(dataset: Dataset, decoded: Mapping[str, Decoded]) -> tuple[list[str], int]:
    """Lines naming each picture that is in two splits, domains or classes; and how many other copies there are."""
    copies = defaultdict(list)
    for domain in dataset.domains.values():
        for row, picture in enumerate(decoded[domain.name].hashes):
            if picture:
                name = domain.paths[row] if domain.paths else f"{domain.name} #{row}"
                copies[picture].append(((domain.name, domain.splits[row], fold(domain.classes[row])), name))
    lines, others = [], 0
    for places in copies.values():
        if len({place for place, _ in places}) > 1:
            lines.append("\n  " + " = ".join(f"{name} ({split})" if split else name for (_, split, _), name in places))
        elif len(places) > 1 and places[0][0][1] is None:  # a seeded split may part them
            lines.append("\n  " + " = ".join(name for _, name in places))
        else:
            others += len(places) - 1
    return lines, others


def check(dataset: Dataset, cache_dir: Path, out: Path) -> None:
    domains = list(dataset.domains.values())
    reading = dataset.benchmark.reading(Options())
    decoded = {domain.name: domain.load(reading, cache_dir) for domain in domains}
    name_class = class_namer(domains)
    rows_of: dict[str, dict[str, list[int]]] = {domain.name: defaultdict(list) for domain in domains}
    for domain in domains:
        for row, spelling in enumerate(domain.classes):
            if row not in decoded[domain.name].errors and domain.splits[row] != "fresh":
                rows_of[domain.name][name_class(spelling)].append(row)
    classes = in_class_order({label for rows in rows_of.values() for label in rows})

    table = [["class", *rows_of]]
    table += [[label, *(str(len(rows.get(label, ()))) for rows in rows_of.values())] for label in classes]
    table.append(["(all)", *(str(sum(map(len, rows.values()))) for rows in rows_of.values())])
    given = [Counter(domain.splits) for domain in domains]
    for split in ("train", "val", "test", "fresh"):
        if any(counts[split] for counts in given):
            table.append([f"({split})", *(str(counts[split]) for counts in given)])
    print(f"{dataset.name}: {len(domains)} domain(s), {len(classes)} class(es)\n\n{as_text(table)}\n")

    for gap in class_gaps({domain: set(rows) for domain, rows in rows_of.items()}, classes):
        print(f"warning: {gap}")
    if not dataset.shared_images:
        leaks, copies = repeated_images(dataset, decoded)
        if leaks:
            print(f"warning: {len(leaks)} duplicate image(s) can cross splits, domains or classes:{''.join(leaks)}")
            if dataset.benchmark.is_own:
                print("Training keeps each on one side of its split, and tests on none that a source has.")
        if copies:
            print(f"note: {copies} duplicate image(s) stay within one split and class")
    known, unreadable = unreadable_files(dataset, decoded)
    if known:
        print(f"note: training skips this benchmark's known unreadable file:{''.join(known)}")

    if classes and decoded[domains[0].name].pixels.ndim == 4:
        shown = classes[:SHEET_CLASSES]

        def first_image(domain: Domain, label: str) -> np.ndarray | None:
            for row in rows_of[domain.name].get(label, ()):
                if not domain.paths:
                    return decoded[domain.name].pixels[row]
                return decode_all([domain.paths[row]], replace(reading, size=SHEET_SIDE)).pixels[0]
            return None

        cells = {domain.name: [first_image(domain, label) for label in shown] for domain in domains[:SHEET_DOMAINS]}
        path = out / f"{slug(dataset.name)}-contact-sheet.png"
        print(f"contact sheet: {save_figure(contact_sheet(cells, shown), path)}")

    problems = [unreadable_message(unreadable)] if unreadable else []
    if len(classes) < 2:
        problems.append(f"only one class was found. Expected {LAYOUT}.")
    for domain in domains if dataset.benchmark.is_own else ():
        problems += content_problems(domain, decoded[domain.name])
    if len(domains) < 2:
        print("note: there is one domain, so there is no target: train with --target none")
    if problems:
        raise UserError("\n".join(problems))
