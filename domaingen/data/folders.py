"""Walks an image folder: its images without the clutter, and the split that each one's folder names."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from domaingen.errors import note

LAYOUT = "FOLDER/{domain}/{class}/images, or FOLDER/{domain}/{train,val}/{class}/images"
IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "jp2", "tga"),
    *("ppm", "pgm", "pbm", "pnm"),
    *("heic", "heif", "dng", "cr2", "nef", "arw", "dcm", "svg", "jxl"),  # unreadable, but never dropped in silence
}
CLUTTER_SUFFIXES = {"txt", "db", "ini", "md", "csv", "json", "jsonl", "xml", "xmp", "yaml", "yml", "aae"}
TABLE_SUFFIXES = ("csv", "tsv", "jsonl")
CLUTTER_FOLDERS = {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "__pycache__"}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "crossval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
# A split's name as a word of a longer one: training_set, seg_test, TrainImages, trainlist01
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?=(?:set|data|list|images?|files)?(?![a-z]))")


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    folders: tuple[str, ...]  # domain, class and any deeper ones; without wrappers and split folders
    split: str | None
    group: str = ""  # such as a patient: its images stay on one side of a split


@dataclass
class Walk:
    images: list[ImageFile] = field(default_factory=list)
    lists: list[tuple[Path, str]] = field(default_factory=list)  # with the split that each names
    tables: list[Path] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    def note_others(self) -> None:
        note_ignored(self.others, "without an image suffix")


def is_table(path: str | Path) -> bool:
    return Path(path).suffix.lower()[1:] in TABLE_SUFFIXES


def note_ignored(paths: list[str], why: str) -> None:
    if paths:
        note(f"note: ignoring {len(paths)} file(s) {why}, such as {paths[0]}")


def normal(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents decomposed. Bytes that are not UTF-8 show."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace")).strip()


@lru_cache(4096)
def fold(name: str) -> str:
    return normal(name).casefold()


def shared_length(paths: Iterable[Sequence[str]]) -> int:
    """How many names all these paths have in common at their start."""
    levels = zip(*paths, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _visible(folder: str) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]:
    """Subfolders and files, in an order that depends on neither the file system nor the suffixes."""
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name.casefold() not in CLUTTER_FOLDERS]
    shown.sort(key=lambda entry: (normal(os.path.splitext(entry.name)[0]), entry.name))
    return [entry for entry in shown if entry.is_dir()], [entry for entry in shown if not entry.is_dir()]


def split_named(name: str) -> str | None:
    """The split that a file or folder is named after, if it is one alone."""
    splits = {SPLIT_NAMES[word] for word in SPLIT_WORD.findall(fold(name))}
    return splits.pop() if len(splits) == 1 else None


def _levels(folder: str, at_most: int = 2) -> int:
    below = _visible(folder)[0] if at_most else []
    return 1 + _levels(below[0].path, at_most - 1) if below else 0


def _split_folders(folders: list[os.DirEntry[str]], at_top: bool) -> dict[str, str]:
    """The split of each sibling, if they are train, val and so on. A class that is called `train` is not."""
    named = [entry for entry in folders if split_named(entry.name)]
    if not all(fold(entry.name) in SPLIT_NAMES for entry in named):
        # Longer names must be alike but for the split: site_a_train and site_b_test are domains.
        patterns = {SPLIT_WORD.sub("", fold(entry.name)) for entry in named}
        if len(patterns) > 1 or (at_top and _levels(named[0].path) < 2):
            named = [entry for entry in named if fold(entry.name) in SPLIT_NAMES]
    splits = {entry.name: str(split_named(entry.name)) for entry in named}
    have_no_other_sibling = len(named) == len(folders)
    include_train_and_another = {"train"} < set(splits.values())
    hold_folders = any(_levels(entry.path, 1) for entry in named)
    # Any one of these three signs could hold for classes too, so it takes two.
    if hold_folders:
        are_splits = have_no_other_sibling or include_train_and_another
    else:
        are_splits = have_no_other_sibling and include_train_and_another
    return splits if are_splits else {}


def _is_split_list(path: str) -> bool:
    """`train.txt` is one by its name; `training_notes.txt` only if it names images."""
    words = re.split(r"[_-]", fold(Path(path).stem).removesuffix("_kfold"))
    with open(path, "rb") as file:
        start = file.read(2000).replace(b"\0", b"").lower()
    return words[-1] in SPLIT_NAMES or any(f".{suffix}".encode() in start for suffix in IMAGE_SUFFIXES)


def walk(root: str, read_splits: bool) -> Walk:
    """Everything under `root` but clutter. With `read_splits`, train and val folders give the split, not a level."""
    found = Walk()

    def visit(folder: str, above: tuple[str, ...], split: str | None, trail: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in trail:  # a link back up the tree
            return
        folders, files = _visible(folder)
        if above[-1:] == ("report",) and any(entry.name == "runs.csv" for entry in files):  # our own figures
            return
        for entry in files:
            suffix = os.path.splitext(entry.name)[1][1:].lower()
            if suffix in IMAGE_SUFFIXES:
                found.images.append(ImageFile(entry.path, above, split))
            elif suffix in ("txt", "lst") and split_named(entry.name) and _is_split_list(entry.path):
                found.lists.append((Path(entry.path), str(split_named(entry.name))))
            elif suffix in TABLE_SUFFIXES and len(above) < 2:
                found.tables.append(Path(entry.path))
            elif suffix not in CLUTTER_SUFFIXES and not folders:
                found.others.append(entry.path)
        splits = _split_folders(folders, not above) if read_splits and split is None else {}
        for entry in folders:
            if not splits:
                visit(entry.path, (*above, normal(entry.name)), split, (*trail, real))
            elif entry.name in splits:
                visit(entry.path, above, splits[entry.name], (*trail, real))
            elif fold(entry.name) != "full":  # Dassl's VLCS repeats its images there
                note(f"note: ignoring {entry.path}, which stands beside the train, val and test folders")

    visit(root, (), None, ())
    return found
