"""A dataset, a target and a seed to the training, validation and test sets of one run.

The class list, the image size and the sources' splits are functions of the sources alone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from domaingen.data.copies import Images
from domaingen.data.domains import Dataset, Domain
from domaingen.data.folders import LAYOUT, fold
from domaingen.data.images import Decoded
from domaingen.data.splits import SourceData, Split, draw_validation, given_parts
from domaingen.errors import UserError, note
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.storage import digest

MAX_SEEN_SHARE = 0.9  # of a target; what is left beyond it is more likely copies that went unnoticed
REMEMBERED_TASKS = 8


@dataclass(frozen=True)
class Task:
    sources: SourceData
    test: Split | None
    fresh: Split | None  # rotated sets: unseen base images at the target's angle
    unseen_classes: list[str]  # the target's alone: numbered after the others, and never predicted
    data_hash: str
    domain_hashes: dict[str, str]  # of each domain's files, at whatever size they are read
    as_declared: bool  # see viewing.py
    left_out: dict[str, int]  # validation and test images that training has seen
    guards: str  # a hash of the splits, where guarding against leaks has changed them


def choose_domains(dataset: Dataset, flags: Flags) -> tuple[str, list[str]]:
    """The target and the sources, as the dataset spells them."""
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
    return target, sources


def class_namer(domains: Sequence[Domain]) -> Callable[[str], str]:
    """Maps a folder's name to its class: `Dog` is `dog`, unless one domain has both (as with letters)."""
    spellings = [set(domain.classes) for domain in domains]
    ambiguous = {key for names in spellings for key, n in Counter(map(fold, names)).items() if n > 1}
    usage = Counter(name for names in spellings for name in names)
    usual = {fold(name): name for name in sorted(usage, key=lambda name: (usage[name], name))}
    return lambda name: name if fold(name) in ambiguous else usual.get(fold(name), name)


def unreadable_files(dataset: Dataset, decoded: Mapping[str, Decoded]) -> tuple[list[str], list[str]]:
    """Lines that name the unreadable files: those a benchmark is known to ship, and the rest."""
    known, others = list[str](), list[str]()
    for name, images in decoded.items():
        for row, reason in images.errors.items():
            path = dataset.domains[name].paths[row]
            is_known = Path(path).as_posix().endswith(dataset.benchmark.known_unreadable)
            (known if is_known else others).append(f"\n  {path}: {reason}")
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
    if sum(facts.faint for facts in decoded.facts) > 0.9 * len(decoded.facts):
        problems.append(
            f"the images of '{domain.name}', such as {domain.paths[0]}, come out nearly black or blank: they use a "
            "small part of their bit depth, as 12-bit values in a 16-bit file do. Scale them to the full range."
        )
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
    reading = dataset.benchmark.reading(options)
    decoded = {name: domain.load(reading, options.cache_dir) for name, domain in domains.items()}
    known, unreadable = unreadable_files(replace(dataset, domains=dict(domains)), decoded)
    if unreadable and not options.skip_unreadable:
        raise UserError(unreadable_message(unreadable))
    if known or unreadable:
        note(f"note: skipping {len(known + unreadable)} unreadable image(s):{''.join(known + unreadable)}")
    for name in domains if dataset.benchmark.is_own else ():
        if problems := content_problems(domains[name], decoded[name]):
            raise UserError(problems[0])
    return decoded


def _parts(
    dataset: Dataset, domains: Mapping[str, Domain], decoded: Mapping[str, Decoded], options: Options
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The part of each row: by the plain protocol, and once a user's images are guarded against leaks."""
    benchmark, target = dataset.benchmark, options.target
    given = {name: given_parts(benchmark, domains[name], decoded[name].errors) for name in domains}
    plain = dict(zip(domains, draw_validation(dataset, [*domains.values()], [*given.values()], options), strict=True))
    if target in domains:
        tested = ("val",) if benchmark.tests_on_val else ("train", "val", "test")
        plain[target] = np.select(
            [np.isin(plain[target], tested), plain[target] == "fresh"], ["test", "fresh"], "skipped"
        )
    if not benchmark.is_own:
        return plain, plain
    sources = [domain for name, domain in domains.items() if name != target]
    images = Images(sources, [decoded[domain.name] for domain in sources])
    drawn = draw_validation(dataset, sources, [given[domain.name] for domain in sources], options, images.clusters())
    guarded = {domain.name: parts for domain, parts in zip(sources, drawn, strict=True)}
    if target in domains:
        seen = Images([domains[target]], [decoded[target]]).seen_in(images)
        if seen.mean() > MAX_SEEN_SHARE:
            raise UserError(
                f"the sources have {seen.sum()} of the {len(seen)} images of the target '{target}', or their "
                "groups, so nothing unseen is left to test on. Remove the copy, or leave it out with "
                "--sources; if group names start again in each domain, make them unique."
            )
        guarded[target] = np.where(seen, "skipped", plain[target])
    return plain, guarded


def load_task(dataset: Dataset, options: Options, sources: Sequence[str]) -> Task:
    key = (
        options.target,
        *sources,
        options.seed,
        options.val_fraction,
        options.max_images,
        dataset.benchmark.reading(options),
    )
    if key not in dataset.memo:
        if len(dataset.memo) == REMEMBERED_TASKS:
            del dataset.memo[next(iter(dataset.memo))]
        dataset.memo[key] = _load_task(dataset, options, sources)
    return dataset.memo[key]


def _load_task(dataset: Dataset, options: Options, sources: Sequence[str]) -> Task:
    names = [*sources] if options.target == NO_TARGET else [*sources, options.target]
    domains = {name: dataset.domains[name].sample(options.max_images) for name in names}
    decoded = _decode(dataset, domains, options)
    plain, parts = _parts(dataset, domains, decoded, options)
    lost = {name: int(np.sum(parts[name] == "skipped") - np.sum(plain[name] == "skipped")) for name in names}
    left_out = {"val": sum(lost[name] for name in sources), "test": lost.get(options.target, 0)}
    for part, number in left_out.items():
        if number:
            note(f"note: {number} image(s) leave the {part} set, because training has seen them or their group")

    name_class = class_namer([domains[name] for name in sources])
    class_of = {spelling: name_class(spelling) for domain in domains.values() for spelling in set(domain.classes)}
    present = {}
    for name in names:
        role = "train" if name in sources else "test"
        present[name] = {class_of[domains[name].classes[row]] for row in np.flatnonzero(parts[name] == role).tolist()}
        if not present[name]:
            raise UserError(f"domain '{name}' has no images to {role} on. Add some, or leave it out with --sources.")
    classes = in_class_order(set().union(*(present[name] for name in sources)))
    if len(classes) < 2:
        raise UserError(f"only one class was found in the sources, '{classes[0]}'. Expected {LAYOUT}.")
    for gap in class_gaps(present, classes):
        note(f"warning: {gap}")
    if unseen := sorted(present.get(options.target, set()) - set(classes)):
        note(f"warning: no source has the target's class(es) {', '.join(unseen)}; their images count as errors")
    index = {name: label for label, name in enumerate([*classes, *unseen])}

    def split(name: str, part: str) -> Split:
        rows = np.flatnonzero(parts[name] == part)
        labels = np.array(
            [index.get(class_of[domains[name].classes[row]], len(index)) for row in rows.tolist()], np.int64
        )
        if part == "val" and len(foreign := rows[labels >= len(classes)]):
            raise UserError(foreign_classes(domains[name], foreign[0]))
        return Split(name, decoded[name].pixels, rows, labels, decoded[name].hashes)

    def content(name: str, hashes: list[str]) -> str:
        return digest([hashes, domains[name].classes, domains[name].splits])

    test, fresh = (split(options.target, part) if options.target in domains else None for part in ("test", "fresh"))
    files = {name: [facts.file or facts.picture for facts in decoded[name].facts] for name in names}
    is_plain = all(np.array_equal(plain[name], parts[name]) for name in names)
    return Task(
        SourceData(classes, [split(name, "train") for name in sources], [split(name, "val") for name in sources]),
        test,
        fresh or None,
        unseen,
        dataset.origin or digest({name: content(name, decoded[name].hashes) for name in names}),
        {name: dataset.origin or content(name, files[name]) for name in names},
        dataset.benchmark.is_own,
        left_out,
        "" if is_plain else digest([parts[name].tolist() for name in names]),
    )
