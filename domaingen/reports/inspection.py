"""`datasets.py check`: what a dataset holds and what is wrong with it, before any training."""

import io
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace

import numpy as np

from domaingen.data.domains import Dataset, Domain
from domaingen.data.folders import LAYOUT, fold
from domaingen.data.images import Decoded, decode_all
from domaingen.data.leaks import Guard
from domaingen.data.splits import count
from domaingen.data.tasks import (
    class_gaps,
    class_namer,
    content_problems,
    in_class_order,
    load_task,
    unreadable_files,
    unreadable_message,
)
from domaingen.errors import UserError
from domaingen.options import NO_TARGET, Options
from domaingen.reports.plotting import contact_sheet, save_figure
from domaingen.reports.tables import as_text
from domaingen.storage import slug, write_csv

SHEET_CLASSES = 16
SHEET_DOMAINS = 12
SHEET_SIDE = 80
SHOWN = 20  # images that are left out


def repeated_images(dataset: Dataset, decoded: Mapping[str, Decoded]) -> tuple[list[str], int]:
    """Lines naming each picture that is in two splits, domains or classes; and how many other copies there are."""
    copies = defaultdict(list)
    for domain in dataset.domains.values():
        for row, picture in enumerate(decoded[domain.name].hashes):
            if picture:
                name = domain.paths[row] if domain.paths else f"{domain.name} #{row}"
                copies[picture].append(((domain.name, domain.splits[row], fold(domain.classes[row])), name))
    lines = []
    others = 0
    for places in copies.values():
        if len({place for place, _ in places}) > 1:
            lines.append("\n  " + " = ".join(f"{name} ({split})" if split else name for (_, split, _), name in places))
        elif len(places) > 1 and places[0][0][1] is None:  # a seeded split may part them
            lines.append("\n  " + " = ".join(name for _, name in places))
        else:
            others += len(places) - 1
    return lines, others


def show_splits(dataset: Dataset, options: Options) -> list[str]:
    """Prints what a run on each target will train, validate and test on. Returns why any of them will be refused."""
    table = [["target", "train", "val", "test", "left out of val", "left out of test"]]
    refusals = []
    left_out = []
    targets = [*dataset.domains, NO_TARGET] if len(dataset.domains) > 1 else [NO_TARGET]
    for target in targets:
        try:
            with redirect_stderr(io.StringIO()):  # the table says what training's notes would
                task = load_task(dataset, replace(options, target=target))
        except UserError as error:
            refusals.append(f"with --target {target}, {error}")
            continue
        lost = Counter(image.part for image in task.seen)
        sizes = [count(task.sources.train), count(task.sources.val), len(task.test or ()), lost["val"], lost["test"]]
        table.append([target, *map(str, sizes)])
        left_out += [{"target": target, **image._asdict()} for image in task.seen]
    print(f"\nWhat training will use, with seed {options.seed}:\n\n{as_text(table)}\n")

    guard = Guard(list(dataset.domains.values()), options.cache_dir)
    sizes = np.bincount(guard.clusters()).tolist()
    together = [size for size in sizes if size > 1]
    if together:
        print(
            f"note: {sum(together)} images form {len(together)} sets of copies, look-alikes or groups. A drawn "
            "validation split keeps each set on one side."
        )
    if not guard.trusts_closeness:
        print("note: images of different classes look alike, so only identical pixels and groups count as seen")
    listing = options.out / f"{slug(dataset.name)}-left-out.csv"
    listing.unlink(missing_ok=True)
    if left_out:
        write_csv(listing, left_out)
        lines = list(dict.fromkeys(f"\n  {row['path']} is {row['reason']}" for row in left_out))
        print(f"warning: training leaves out {len(lines)} image(s), all listed in {listing}:{''.join(lines[:SHOWN])}")
    return refusals


def check(dataset: Dataset, options: Options) -> None:
    cache_dir = options.cache_dir
    out = options.out
    domains = list(dataset.domains.values())
    preprocessing = dataset.benchmark.preprocessing(Options())
    decoded = {domain.name: domain.load(preprocessing, cache_dir) for domain in domains}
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
                return decode_all([domain.paths[row]], replace(preprocessing, size=SHEET_SIDE)).pixels[0]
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
    if dataset.benchmark.is_own and not problems:
        problems = show_splits(dataset, options)
    if problems:
        raise UserError("\n".join(problems))
