"""A dataset, a target and a seed to the training, validation and test sets of one run.

The class list, the image size and the sources' splits are functions of the sources alone.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from domaingen.data.domains import Dataset, Domain
from domaingen.data.folders import LAYOUT, fold
from domaingen.data.images import DECODER_VERSION, Decoded
from domaingen.errors import UserError, note
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.storage import digest

UNKNOWN_CLASS = -1  # a target class that no source has; never predicted


@dataclass(frozen=True)
class Split:
    """Some rows of one domain."""

    domain: str
    pixels: np.ndarray  # the whole domain, usually memory-mapped
    rows: np.ndarray
    labels: np.ndarray  # of `rows`
    content: str = ""  # a hash of `pixels`

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, at_most: int) -> "Split":
        """Rows at even intervals, and so from all classes."""
        kept = np.linspace(0, len(self), min(at_most, len(self)), endpoint=False).astype(int)
        return replace(self, rows=self.rows[kept], labels=self.labels[kept])


@dataclass(frozen=True)
class SourceData:
    """All that training and selection may see. The lists have one split for each source."""

    classes: list[str]
    train: list[Split]
    val: list[Split]

    def map(self, convert: Callable[[Split], Split]) -> "SourceData":
        return SourceData(self.classes, list(map(convert, self.train)), list(map(convert, self.val)))


@dataclass(frozen=True)
class Task:
    sources: SourceData
    test: Split | None
    fresh: Split | None  # rotated sets: unseen base images at the target's angle
    data_hash: str


def count(splits: Iterable[Split]) -> int:
    return sum(map(len, splits))


def choose_domains(dataset: Dataset, flags: Flags) -> tuple[str, list[str]]:
    """The target and the sources, as the dataset spells them."""
    target = flags["target"]
    if fold(target) == NO_TARGET and NO_TARGET in map(fold, dataset.domains):
        raise UserError(f"--target {target} trains on every domain, so rename the domain that has this name")
    target = NO_TARGET if fold(target) == NO_TARGET else dataset.domain_named(target, "--target")
    named = {dataset.domain_named(name, "--sources") for name in flags.get("sources", ())}
    if target in named:
        raise UserError(f"--sources includes the target, {target}. The target is never trained on: remove it.")
    sources = [name for name in dataset.domains if name != target and (name in named or not named)]
    if not sources:
        raise UserError(
            f"{dataset.name} has only one domain, {target}. A target and at least one source are needed "
            f"(two sources for the domain losses). Expected {LAYOUT}."
        )
    return target, sources


def class_namer(domains: Sequence[Domain]) -> Callable[[str], str]:
    """Maps a folder's name to its class: `Dog` is `dog`, unless one domain has both (as with letters)."""
    spellings = [set(domain.classes) for domain in domains]
    ambiguous = {key for names in spellings for key, n in Counter(map(fold, names)).items() if n > 1}
    usage = Counter(name for names in spellings for name in names)
    usual = {fold(name): name for name in sorted(usage, key=lambda name: (usage[name], name))}
    return lambda name: name if fold(name) in ambiguous else usual.get(fold(name), name)


def split_rows(
    dataset: Dataset, domain: Domain, options: Options, skipped: Iterable[int] = ()
) -> dict[str, np.ndarray]:
    """The rows that a domain gives as a source (train, val) and as the target (test, fresh)."""
    given = np.array([split or "train" for split in domain.splits], dtype="U8")
    given[list(skipped)] = "skipped"
    tests_on_val = dataset.benchmark.tests_on_val
    if tests_on_val and "test" in given:
        given = np.select([given == "val", given == "test"], ["train", "val"], given)
    if "val" not in given:
        stream = 0 if dataset.shared_images else zlib.crc32(domain.name.encode())
        rng = np.random.RandomState([options.seed, stream])
        by_class = defaultdict(list)
        for row in np.flatnonzero(given == "train").tolist():
            by_class[fold(domain.classes[row])].append(row)
        for _, rows in sorted(by_class.items()):
            wanted = max(1, round(options.val_fraction * len(rows))) if options.val_fraction else 0
            given[rng.permutation(rows)[: min(wanted, len(rows) - 1)]] = "val"
    test = given == "val" if tests_on_val else np.isin(given, ("train", "val", "test"))
    return {"test": np.flatnonzero(test), **{name: np.flatnonzero(given == name) for name in ("train", "val", "fresh")}}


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


def load_task(dataset: Dataset, options: Options, sources: Sequence[str]) -> Task:
    names = [*sources] if options.target == NO_TARGET else [*sources, options.target]
    domains = {name: dataset.domains[name] for name in names}
    decoded = {name: domain.load(options.image_size, options.cache_dir) for name, domain in domains.items()}
    known, unreadable = unreadable_files(dataset, decoded)
    if unreadable and not options.skip_unreadable:
        raise UserError(unreadable_message(unreadable))
    if known or unreadable:
        note(f"note: skipping {len(known + unreadable)} unreadable image(s):{''.join(known + unreadable)}")

    rows = {name: split_rows(dataset, domains[name], options, decoded[name].errors) for name in names}
    name_class = class_namer([domains[name] for name in sources])
    class_of = {spelling: name_class(spelling) for domain in domains.values() for spelling in set(domain.classes)}
    present = {}
    for name in names:
        role = "train" if name in sources else "test"
        if not len(rows[name][role]):
            raise UserError(f"domain '{name}' has no images to {role} on. Add some, or leave it out with --sources.")
        present[name] = {class_of[domains[name].classes[row]] for row in rows[name][role]}
    classes = in_class_order(set().union(*(present[name] for name in sources)))
    if len(classes) < 2:
        raise UserError(f"only one class was found in the sources, '{classes[0]}'. Expected {LAYOUT}.")
    for gap in class_gaps(present, classes):
        note(f"warning: {gap}")
    if unseen := sorted(present.get(options.target, set()) - set(classes)):
        note(f"warning: no source has the target's class(es) {', '.join(unseen)}; their images count as errors")

    index = {name: label for label, name in enumerate(classes)}
    content = {name: digest([decoded[name].hashes, domain.classes, domain.splits]) for name, domain in domains.items()}

    def split(name: str, part: str) -> Split:
        labels = [index.get(class_of[domains[name].classes[row]], UNKNOWN_CLASS) for row in rows[name][part]]
        pixels = decoded[name].pixels
        pixels_hash = digest([name, content[name], pixels.shape, DECODER_VERSION])  # a rotated set's name is its angle
        return Split(name, pixels, rows[name][part], np.array(labels, np.int64), pixels_hash)

    test, fresh = (split(options.target, part) if options.target in domains else None for part in ("test", "fresh"))
    return Task(
        SourceData(classes, [split(name, "train") for name in sources], [split(name, "val") for name in sources]),
        test,
        fresh or None,
        dataset.origin or digest(content),
    )
