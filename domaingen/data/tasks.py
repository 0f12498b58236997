"""A dataset, a target and a seed to the training, validation and test sets of one run.

The class list, the image size and the sources' splits are functions of the sources alone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domaingen.data.cache import require_room
from domaingen.data.domains import Dataset, Domain
from domaingen.data.folders import LAYOUT, fold
from domaingen.data.images import TOO_FEW_BITS, Decoded, use_too_few_bits
from domaingen.data.leaks import Guard
from domaingen.data.splits import SourceData, Split, draw_validation, given_parts, resplit
from domaingen.errors import UserError, note
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.storage import digest

MAX_SEEN_SHARE = 0.9  # of a target; what is left beyond it is more likely copies that went unnoticed
REMEMBERED_TASKS = 8


class LeftOut(NamedTuple):
    path: str
    domain: str
    part: str  # the set that it would have been in: train, val or test
    reason: str


@dataclass(frozen=True)
class Task:
    sources: SourceData
    test: Split | None
    fresh: Split | None  # rotated sets: unseen base images at the target's angle
    unseen_classes: list[str]  # the target's alone: numbered after the others, and never predicted
    data_hash: str
    domain_hashes: dict[str, str]  # of each domain's files, at whatever size they are read
    viewer: int  # how its files were read: see viewing.py
    seen: list[LeftOut]  # validation and test images that training has seen
    unreadable: list[LeftOut]
    left_out_hash: str  # tells test sets apart; empty if the guard took no image out
    grouped_by: str  # what the groups come from, if there are any
    guards: str  # a hash of the splits, where guarding against leaks has changed them


def choose_domains(dataset: Dataset, flags: Flags) -> Flags:
    """The target and the sources, as the dataset spells them. No sources stands for all the other domains."""
    target = flags["target"]
    if fold(target) == NO_TARGET and NO_TARGET in map(fold, dataset.domains):
        raise UserError(f"--target {target} trains on every domain, so rename the domain that has this name")
    if len(dataset.domains) == 1 and fold(target) != NO_TARGET:
        target = next(iter(dataset.domains))
    target = NO_TARGET if fold(target) == NO_TARGET else dataset.domain_named(target, "--target")
    named = {dataset.domain_named(name, "--sources") for name in flags.get("sources", ())}
    if target in named:
        raise UserError(f"--sources includes the target, {target}. The target is never trained on: remove it.")
    sources = [name for name in dataset.domains if name != target and (name in named or not named)]
    if not sources:
        raise UserError(
            f"{dataset.name} has only one domain, {target}. To train on it, give --target none. "
            "A target and at least one source are needed "
            f"(two sources for the domain losses), and it has too few folder levels or columns for that. "
            f"Expected {LAYOUT}, or a table with a domain column."
        )
    are_all_others = len(sources) + (target != NO_TARGET) == len(dataset.domains)
    return {"target": target, "sources": () if are_all_others else tuple(sources)}


def class_namer(domains: Sequence[Domain]) -> Callable[[str], str]:
    """Maps a folder's name to its class: `Dog` is `dog`, unless one domain has both (as with letters)."""
    spellings = [set(domain.classes) for domain in domains]
    ambiguous = {key for names in spellings for key, n in Counter(map(fold, names)).items() if n > 1}
    usage = Counter(name for names in spellings for name in names)
    usual = {fold(name): name for name in sorted(usage, key=lambda name: (usage[name], name))}
    return lambda name: name if fold(name) in ambiguous else usual.get(fold(name), name)


def unreadable_files(dataset: Dataset, decoded: Mapping[str, Decoded]) -> tuple[list[str], list[str]]:
    """Lines that name the unreadable files: those a benchmark is known to ship, and the rest."""
    known: list[str] = []
    others: list[str] = []
    for name, images in decoded.items():
        for row, reason in images.errors.items():
            path = dataset.domains[name].paths[row]
            is_known = Path(path).as_posix().endswith(dataset.benchmark.known_unreadable)
            lines = known if is_known else others
            lines.append(f"\n  {path}: {reason}")
    return known, others


def unreadable_message(lines: Sequence[str]) -> str:
    remedy = "Replace or remove them, or train with --skip-unreadable."
    return f"{len(lines)} image(s) cannot be read:{''.join(lines)}\n{remedy}"


def in_class_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (fold(name), name))


def class_gaps(present: Mapping[str, set[str]], classes: Sequence[str]) -> list[str]:
    missing = {domain: [name for name in classes if name not in names] for domain, names in present.items()}
    return [f"domain '{domain}' has no images of: {', '.join(names)}" for domain, names in missing.items() if names]


def content_problems(domain: Domain, decoded: Decoded) -> list[str]:
    """What makes one of a user's domains unfit to train or test on."""
    problems = []
    if use_too_few_bits(decoded.facts):
        example = next(path for path, facts in zip(domain.paths, decoded.facts, strict=True) if facts.faint)
        problems.append(f"the images of '{domain.name}', such as {example}, come out {TOO_FEW_BITS}")
    classes = defaultdict(set)
    for split, name in set(zip(domain.splits, domain.classes, strict=True)):
        classes[split].add(fold(name))
    for split in ("val", "test"):
        if classes["train"] and classes[split] and not classes[split] & classes["train"]:
            problems.append(foreign_classes(domain, domain.splits.index(split)))
    return problems


def foreign_classes(domain: Domain, row: int) -> str:
    return (
        f"the {domain.splits[row]} split of '{domain.name}' has the class '{domain.classes[row]}', which training "
        f"lacks (see {domain.paths[row]}). Sort its images into the training classes, or remove it."
    )


def _decode(dataset: Dataset, domains: Mapping[str, Domain], options: Options) -> dict[str, Decoded]:
    preprocessing = dataset.benchmark.preprocessing(options)
    require_room([(domain.paths, domain.owner) for domain in domains.values()], preprocessing, options.cache_dir)
    decoded = {name: domain.load(preprocessing, options.cache_dir) for name, domain in domains.items()}
    known, unreadable = unreadable_files(replace(dataset, domains=dict(domains)), decoded)
    if unreadable and not options.skip_unreadable:
        raise UserError(unreadable_message(unreadable))
    if known or unreadable:
        note(f"note: skipping {len(known + unreadable)} unreadable image(s):{''.join(known + unreadable)}")
    for name in domains if dataset.benchmark.is_own else ():
        problems = content_problems(domains[name], decoded[name])
        if problems:
            raise UserError(problems[0])
    return decoded


Parts = dict[str, np.ndarray]  # for each row of each domain: train, val, test, fresh or skipped


def _unguarded_parts(dataset: Dataset, domains: Mapping[str, Domain], given: Parts, options: Options) -> Parts:
    """By a benchmark's protocol."""
    if options.resplit and not options.fold:
        drawn = [resplit(dataset, domains[name], given[name], options) for name in domains]
        tested = ["train"]
    else:
        drawn = draw_validation(dataset, list(domains.values()), list(given.values()), options)
        tested = ["val"] if dataset.benchmark.tests_on_val else ["train", "val", "test"]
    parts = dict(zip(domains, drawn, strict=True))
    if options.target in domains:
        target = parts[options.target]
        parts[options.target] = np.select([np.isin(target, tested), target == "fresh"], ["test", "fresh"], "skipped")
    return parts


def _guarded_parts(
    dataset: Dataset, domains: Mapping[str, Domain], given: Parts, options: Options
) -> tuple[Parts, list[LeftOut]]:
    """For a user's own images: no picture or group that trains is also in the validation or the test set."""
    sources = [domain for domain in domains.values() if domain.name != options.target]
    guard = Guard(sources, options.cache_dir)
    pooled = np.concatenate([given[domain.name] for domain in sources])
    is_used = np.isin(pooled, ("train", "val"))

    seen = guard.seen_by_training(pooled == "train", pooled == "val") if "val" in pooled else {}
    left_out = [LeftOut(guard.paths[row], guard.strata[row][0], "val", seen[row]) for row in sorted(seen)]
    pooled[list(seen)] = "skipped"
    kept = np.split(pooled, np.cumsum([len(domain.classes) for domain in sources])[:-1])
    needs_drawing = options.val_fraction and any("val" not in own for own in kept)
    if needs_drawing or options.fold:
        kept = draw_validation(dataset, sources, kept, options, guard.clusters())
    parts = {domain.name: own for domain, own in zip(sources, kept, strict=True)}

    if options.target in domains:
        target = domains[options.target]
        seen = guard.seen_in_sources(target, is_used)
        seen = {row: reason for row, reason in seen.items() if given[target.name][row] != "skipped"}
        if len(seen) > MAX_SEEN_SHARE * len(target.paths):
            row = next(iter(seen))
            raise UserError(
                f"the sources have {len(seen)} of the {len(target.paths)} images of the target '{target.name}', or "
                f"their groups, so nothing unseen is left to test on: {target.paths[row]} is {seen[row]}. Remove the "
                "copy, or leave it out with --sources. If the names of groups start again in each domain, give "
                "--groups-per-domain."
            )
        left_out += [LeftOut(target.paths[row], target.name, "test", reason) for row, reason in seen.items()]
        parts[target.name] = np.where(given[target.name] == "skipped", "skipped", "test")
        parts[target.name][list(seen)] = "skipped"
    return parts, left_out


def load_task(dataset: Dataset, options: Options) -> Task:
    sources = dataset.sources_of(options)
    key = (
        options.target,
        *sources,
        options.seed,
        options.val_fraction,
        options.resplit,
        options.fold,
        options.max_images,
        dataset.benchmark.preprocessing(options),
    )
    if key not in dataset.tasks:
        if len(dataset.tasks) == REMEMBERED_TASKS:
            del dataset.tasks[next(iter(dataset.tasks))]
        dataset.tasks[key] = _load_task(dataset, options, sources)
    return dataset.tasks[key]


def _load_task(dataset: Dataset, options: Options, sources: Sequence[str]) -> Task:
    target = options.target
    names = [*sources] if target == NO_TARGET else [*sources, target]
    domains = {name: dataset.domains[name].sample(options.max_images) for name in names}
    decoded = _decode(dataset, domains, options)
    unreadable = [
        LeftOut(domains[name].paths[row], name, "test" if name == target else "train", f"unreadable: {reason}")
        for name in names
        for row, reason in decoded[name].errors.items()
    ]

    given = {name: given_parts(dataset.benchmark, domains[name], decoded[name].errors) for name in names}
    unguarded = _unguarded_parts(dataset, domains, given, options)
    parts, seen = _guarded_parts(dataset, domains, given, options) if dataset.benchmark.is_own else (unguarded, [])
    for part, number in Counter(image.part for image in seen).items():
        note(f"note: {number} image(s) leave the {part} set, because training has seen them or their group")
    guard_changed_splits = any(not np.array_equal(unguarded[name], parts[name]) for name in names)

    name_class = class_namer([domains[name] for name in sources])
    class_of = {spelling: name_class(spelling) for domain in domains.values() for spelling in set(domain.classes)}
    classes, unseen = _list_classes(domains, parts, class_of, target)
    index = {name: label for label, name in enumerate([*classes, *unseen])}
    label_of = {spelling: index.get(name, len(index)) for spelling, name in class_of.items()}

    def split(name: str, part: str) -> Split:
        rows = np.flatnonzero(parts[name] == part)
        labels = np.array([label_of[domains[name].classes[row]] for row in rows.tolist()], np.int64)
        foreign = rows[labels >= len(classes)]
        if part == "val" and len(foreign):
            raise UserError(foreign_classes(domains[name], int(foreign[0])))
        return Split(name, decoded[name].pixels, rows, labels, decoded[name].hashes, domains[name].paths)

    def content(name: str, hashes: list[str]) -> str:
        return digest([hashes, domains[name].classes, domains[name].splits])

    file_hashes = {name: [facts.file or facts.picture for facts in decoded[name].facts] for name in names}
    left_out_hash = ""
    untested = {image.path for image in seen if image.part == "test"}
    if untested:
        files = zip(domains[target].paths, file_hashes[target], strict=True)
        left_out_hash = digest(sorted(file for path, file in files if path in untested))
    return Task(
        SourceData(classes, [split(name, "train") for name in sources], [split(name, "val") for name in sources]),
        test=split(target, "test") if target in domains else None,
        fresh=split(target, "fresh") or None if target in domains else None,
        unseen_classes=unseen,
        data_hash=dataset.origin or digest({name: content(name, decoded[name].hashes) for name in names}),
        domain_hashes={name: dataset.origin or content(name, file_hashes[name]) for name in names},
        viewer=dataset.benchmark.preprocessing(options).viewer,
        seen=seen,
        unreadable=unreadable,
        left_out_hash=left_out_hash,
        grouped_by=dataset.grouped_by,
        guards=digest([parts[name].tolist() for name in names]) if guard_changed_splits else "",
    )


def _list_classes(
    domains: Mapping[str, Domain], parts: Parts, class_of: Mapping[str, str], target: str
) -> tuple[list[str], list[str]]:
    """The classes of the sources, and those that only the target has."""
    present = {}
    for name, domain in domains.items():
        part = "test" if name == target else "train"
        present[name] = {class_of[domain.classes[row]] for row in np.flatnonzero(parts[name] == part).tolist()}
        if not present[name]:
            raise UserError(f"domain '{name}' has no images to {part} on. Add some, or leave it out with --sources.")
    classes = in_class_order({label for name, labels in present.items() if name != target for label in labels})
    if len(classes) < 2:
        raise UserError(f"only one class was found in the sources, '{classes[0]}'. Expected {LAYOUT}.")
    for gap in class_gaps(present, classes):
        note(f"warning: {gap}")
    unseen = sorted(present.get(target, set()) - set(classes))
    if unseen:
        note(f"warning: no source has the target's class(es) {', '.join(unseen)}; their images count as errors")
    return classes, unseen
