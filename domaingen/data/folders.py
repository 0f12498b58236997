"""Reads the layout of an image folder: which domain, class and split each file belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from domaingen.errors import UserError, note

LAYOUT = "FOLDER/{domain}/{class}/images, or FOLDER/{domain}/{train,val}/{class}/images"
IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "jp2", "tga"),
    *("ppm", "pgm", "pbm", "pnm"),
    *("heic", "heif", "dng", "cr2", "nef", "arw", "dcm", "svg", "jxl"),  # unreadable, but never dropped in silence
}
CLUTTER_SUFFIXES = {"txt", "db", "ini", "md", "csv", "json", "xml", "xmp", "yaml", "yml", "aae"}
CLUTTER_FOLDERS = {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "__pycache__"}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LIST_SUFFIX = re.compile(rf"(?:^|[_-])({'|'.join(SPLIT_NAMES)})(?:_kfold)?\.txt$", re.IGNORECASE)
LIST_LINE = re.compile(r"""["']?(?P<path>.+?)["']?(?:[\s,;]+["']?(?P<label>\d+)(?:\.0*)?["']?)?[\s,;]*""")


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    folders: tuple[str, ...]  # domain, class and any deeper ones; without wrappers and split folders
    split: str | None


@dataclass
class Walk:
    images: list[ImageFile] = field(default_factory=list)
    lists: list[tuple[Path, str]] = field(default_factory=list)  # with the split that each names
    others: list[str] = field(default_factory=list)

    def note_others(self) -> None:
        _note_ignored(self.others, "without an image suffix")


def _note_ignored(paths: list[str], why: str) -> None:
    if paths:
        note(f"note: ignoring {len(paths)} file(s) {why}, such as {paths[0]}")


def normal(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents decomposed. Bytes that are not UTF-8 show."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace")).strip()


def fold(name: str) -> str:
    return normal(name).casefold()


def _visible(folder: str) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]:
    """Subfolders and files, in an order that depends on neither the file system nor the suffixes."""
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name.casefold() not in CLUTTER_FOLDERS]
    shown.sort(key=lambda entry: (normal(os.path.splitext(entry.name)[0]), entry.name))
    return [entry for entry in shown if entry.is_dir()], [entry for entry in shown if not entry.is_dir()]


def _split_folders(folders: list[os.DirEntry[str]]) -> bool:
    """Whether these siblings are train, val and so on. A class that is called `train` is not."""
    named = [entry for entry in folders if fold(entry.name) in SPLIT_NAMES]
    only_splits = len(named) == len(folders)
    train_and_more = {"train"} < {SPLIT_NAMES[fold(entry.name)] for entry in named}
    hold_folders = any(_visible(entry.path)[0] for entry in named)
    return only_splits + train_and_more + hold_folders >= 2  # a set of classes can have any one of these signs


def walk(root: str, read_splits: bool) -> Walk:
    """Everything under `root` but clutter. With `read_splits`, train and val folders give the split, not a level."""
    found = Walk()

    def visit(folder: str, above: tuple[str, ...], split: str | None, trail: tuple[str, ...]) -> None:
        if (real := os.path.realpath(folder)) in trail:  # a link back up the tree
            return
        folders, files = _visible(folder)
        if above[-1:] == ("report",) and any(entry.name == "runs.csv" for entry in files):  # our own figures
            return
        for entry in files:
            suffix = os.path.splitext(entry.name)[1][1:].lower()
            if suffix in IMAGE_SUFFIXES:
                found.images.append(ImageFile(entry.path, above, split))
            elif named := LIST_SUFFIX.search(entry.name):
                found.lists.append((Path(entry.path), SPLIT_NAMES[named[1].lower()]))
            elif suffix not in CLUTTER_SUFFIXES and not folders:
                found.others.append(entry.path)
        are_splits = read_splits and split is None and _split_folders(folders)
        for entry in folders:
            if not are_splits:
                visit(entry.path, (*above, normal(entry.name)), split, (*trail, real))
            elif fold(entry.name) in SPLIT_NAMES:
                visit(entry.path, above, SPLIT_NAMES[fold(entry.name)], (*trail, real))
            elif fold(entry.name) != "full":  # Dassl's VLCS repeats its images there
                note(f"note: ignoring {entry.path}, which stands beside the train, val and test folders")

    visit(root, (), None, ())
    return found


def scan(root: Path, depth: int = 2) -> list[ImageFile]:
    """Every labelled image under `root`, whose `folders` then start with `depth` levels: domain and class."""
    found = walk(os.path.realpath(root), read_splits=True)
    images = found.images
    while True:  # peel off `images/`, or the folder that unzipping adds
        labelled = [image for image in images if len(image.folders) >= depth]
        deeper = sum(len(image.folders) > depth for image in labelled)
        if len({image.folders[0] for image in labelled}) != 1 or 2 * deeper <= len(labelled):
            break
        images = [replace(image, folders=image.folders[1:]) for image in images]
    if not images:
        raise UserError(f"{root} holds no images. Expected {LAYOUT}.")
    if 2 * len(labelled) <= len(images):
        raise UserError(
            f"{root} has too few folder levels for domains and classes (see {images[0].path}). Expected {LAYOUT}, "
            "with a target domain and at least one source."
        )
    _note_ignored([image.path for image in images if len(image.folders) < depth], "outside the class folders")
    found.note_others()
    class_folders = {os.path.dirname(image.path) for image in labelled}
    lists = [(path, split) for path, split in found.lists if str(path.parent) not in class_folders]
    if depth == 1:
        return labelled
    labelled = _unwrap_domains(labelled)
    return _apply_lists(labelled, lists) if lists else labelled


def _unwrap_domains(images: list[ImageFile]) -> list[ImageFile]:
    """Peels off a domain's only folder, as in pen/pen/{class} or pen/images/{class}, unless it is a class."""
    layout = {image.folders for image in images}
    children: dict[str, set[str]] = defaultdict(set)
    for domain, child, *_ in layout:
        children[domain].add(fold(child))
    classes = {fold(folders[1]) for folders in layout if len(folders) == 2 or len(children[folders[0]]) > 1}
    wrapped = {domain for domain, names in children.items() if len(names) == 1 and not names & classes}
    if not wrapped:
        return images
    peeled = {folders: (folders[0], *folders[2:]) if folders[0] in wrapped else folders for folders in layout}
    return _unwrap_domains([replace(image, folders=peeled[image.folders]) for image in images])


def _list_lines(path: Path) -> Iterator[tuple[str, str, str | None]]:
    """For each line: where it is, its path and its label."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"the split list {path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise UserError(f"the split list {path} names no images. Fill it in, or remove it.")
    for number, line in enumerate(text.splitlines(), 1):
        line = line.strip()
        if line.strip(",;") and not line.startswith("#") and (parts := LIST_LINE.fullmatch(line)):
            yield f"{path}, line {number}", parts["path"], parts["label"]


class _Finder:
    """Matches a listed path to a file by their common ending, so a list may start from any folder."""

    def __init__(self, images: list[ImageFile]) -> None:
        self.domains = {fold(name) for name in {image.folders[0] for image in images}}
        self.by_ending: dict[tuple[str, ...], list[ImageFile]] = defaultdict(list)
        for image in images:
            self.by_ending[self._parts(image.path)[-2:]].append(image)

    @staticmethod
    def _parts(path: str) -> tuple[str, ...]:
        return tuple(part.strip() for part in fold(path).replace("\\", "/").split("/") if part not in ("", "."))

    def find(self, listed: str, list_path: Path) -> list[ImageFile]:
        parts = self._parts(listed)
        # A path that starts at the class leaves the domain to the list's own name or folder.
        list_names = (LIST_SUFFIX.sub("", fold(list_path.name)), fold(list_path.parent.name))
        domains = self.domains.intersection(parts[:-2]) or list_names
        found = [image for image in self.by_ending.get(parts[-2:], []) if fold(image.folders[0]) in domains]
        if len(found) > 1:
            ending = normal(listed).replace("\\", "/").removeprefix("./")
            found = [image for image in found if normal(Path(image.path).as_posix()).endswith(ending)]
        return found


def _apply_lists(images: list[ImageFile], lists: list[tuple[Path, str]]) -> list[ImageFile]:
    """Takes splits from the lists. Classes go by folder name, so labels may count from 0 or 1, but must agree."""
    finder, splits = _Finder(images), dict[str, str]()
    listed_splits: dict[str, set[str]] = defaultdict(set)
    for path, split in sorted(lists, key=lambda item: item[1] == "test"):
        class_of_label: dict[tuple[str, int], str] = {}
        for place, listed, label in _list_lines(path):
            found = finder.find(listed, path)
            if len(found) != 1:
                raise UserError(
                    f"{place}: there is no image {listed}. Restore the file, or correct or remove the line; "
                    "each line is 'domain/class/file label'."
                )
            image = found[0]
            domain, name = image.folders[:2]
            if label and (other := class_of_label.setdefault((domain, int(label)), name)) != name:
                raise UserError(f"{place}: label {label} is given to both '{other}' and '{name}'. Correct the list.")
            # PACS's test lists repeat the other two.
            if splits.setdefault(image.path, split) != split and split != "test":
                raise UserError(f"{place}: {listed} is listed for both training and validation. Remove one of them.")
            listed_splits[domain].add(split)
    kept = []
    for image in images:
        if image.path in splits:
            kept.append(replace(image, split=splits[image.path]))
        elif "train" not in listed_splits[image.folders[0]]:
            kept.append(image)
    if len(kept) < len(images):
        note(f"note: ignoring {len(images) - len(kept)} image(s) that no split list names")
    return kept
