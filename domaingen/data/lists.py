"""Split lists: text files that say which images are for training, validation or testing."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from domaingen.data.folders import ImageFile, fold, normal
from domaingen.errors import UserError, note

LIST_LINE = re.compile(r"""["']?(?P<path>.+?)["']?(?:[\s,;]+["']?(?P<label>\d+)(?:\.0*)?["']?)?[\s,;]*""")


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
        parts = LIST_LINE.fullmatch(line)
        if parts and line.strip(",;") and not line.startswith("#"):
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
        in_name = [
            name for name in self.domains if re.search(rf"(^|[\W_]){re.escape(name)}[\W_]", fold(list_path.name))
        ]
        list_names = (max(in_name, key=len, default=""), fold(list_path.parent.name))
        domains = self.domains.intersection(parts[:-2]) or list_names
        found = [image for image in self.by_ending.get(parts[-2:], []) if fold(image.folders[0]) in domains]
        if len(found) > 1:
            ending = normal(listed).replace("\\", "/").removeprefix("./")
            found = [image for image in found if normal(Path(image.path).as_posix()).endswith(ending)]
        return found


def apply_lists(images: list[ImageFile], lists: list[tuple[Path, str]]) -> list[ImageFile]:
    """Takes splits from the lists. Classes go by folder name, so labels may count from 0 or 1, but must agree."""
    finder = _Finder(images)
    splits: dict[str, str] = {}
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
            other = class_of_label.setdefault((domain, int(label)), name) if label else name
            if other != name:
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
