"""Which of a folder's levels are its domains, its classes and its groups."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path

from domaingen.data.folders import LAYOUT, ImageFile, fold, normal, note_ignored, walk
from domaingen.data.lists import apply_lists
from domaingen.data.table import refuse_if_it_holds_the_labels
from domaingen.errors import UserError

MASK_WORD = r"(?:masks?|seg|segmentations?|labels?|annotations?|gt|ground[ _-]?truth)"
MASK_FOLDER, MASK_ENDING = re.compile(rf"(?:.*[ _-])?{MASK_WORD}"), re.compile(rf"[ _.-]{MASK_WORD}(?:[ _-]?\d+)?$")
IMAGE_FOLDERS = ("images", "image", "imgs", "img")


def scan(root: Path, depth: int = 2) -> list[ImageFile]:
    """Every labelled image under `root`, whose `folders` then start with `depth` levels: domain and class."""
    found = walk(os.path.realpath(root), read_splits=True)
    images = _without_masks(found.images)
    if not images:
        raise UserError(f"{root} holds no images. Expected {LAYOUT}.")
    while True:  # peel off `images/`, or the folder that unzipping adds
        labelled = [image for image in images if len(image.folders) >= depth]
        deeper = sum(len(image.folders) > depth for image in labelled)
        if len({image.folders[0] for image in labelled}) != 1 or 2 * deeper <= len(labelled):
            break
        images = [replace(image, folders=image.folders[1:]) for image in images]
    if 2 * len(labelled) <= len(images):  # class folders alone are one domain
        images = [replace(image, folders=(normal(root.resolve().name), *image.folders)) for image in images]
        labelled = [image for image in images if len(image.folders) >= depth]
    labelled = _unwrap_domains(labelled) if depth == 2 else labelled
    for table in found.tables:
        refuse_if_it_holds_the_labels(table, images, {image.path: image.folders[depth - 1] for image in labelled})
    if 2 * len(labelled) <= len(images):
        raise UserError(f"{root} has too few folder levels (see {images[0].path}). Expected {LAYOUT}.")
    note_ignored([image.path for image in images if len(image.folders) < depth], "outside the class folders")
    found.note_others()
    if depth == 1:
        return labelled
    _refuse_unclear_levels(root, {image.folders for image in labelled})
    class_folders = {os.path.dirname(image.path) for image in labelled}
    lists = [(path, split) for path, split in found.lists if str(path.parent) not in class_folders]
    return _with_groups(apply_lists(labelled, lists) if lists else labelled)


def _without_masks(images: list[ImageFile]) -> list[ImageFile]:
    """Leaves out `masks/` beside `images/`, and `x_mask.png` beside `x.png`."""
    layout = {image.folders for image in images}
    have_images = {folders[:i] for folders in layout for i, name in enumerate(folders) if fold(name) in IMAGE_FOLDERS}
    mask_folders = {
        folders
        for folders in layout
        if any(folders[:i] in have_images and MASK_FOLDER.fullmatch(fold(name)) for i, name in enumerate(folders))
    }
    stems = [os.path.splitext(image.path)[0].lower() for image in images]
    known, kept, masks = set(stems), [], []
    for image, stem in zip(images, stems, strict=True):
        ending = MASK_ENDING.search(stem[-24:])
        if image.folders in mask_folders or (ending and stem.removesuffix(ending[0]) in known):
            masks.append(image.path)
        else:
            kept.append(image)
    note_ignored(masks, "that are masks of the images")
    return kept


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


def _are_numbered(names: set[str]) -> bool:
    """Like patient_1 and patient_2."""
    patterns = {re.sub(r"\d+", "", name) for name in names}
    return len(patterns) == 1 and patterns != {""}


def _refuse_unclear_levels(root: Path, layout: set[tuple[str, ...]]) -> None:
    """Classes are the names that come again in each branch. That must not fit another level better."""
    remedy = f"Arrange it as {LAYOUT}, or list the images in a table and pass --dataset FILE.csv."
    classes, inside = defaultdict[str, set[str]](set), defaultdict[tuple[str, str], set[str]](set)
    for domain, name, *deeper in layout:
        classes[domain].add(fold(name))
        inside[domain, name] |= set(map(fold, deeper[:1]))
    if len(classes) > 1 and max(Counter(chain(*classes.values())).values()) == 1:
        raise UserError(
            f"no two domains of {root} share a class: are {', '.join(sorted(classes)[:4])} the classes? {remedy}"
        )
    outer, inner = set().union(*classes.values()), set().union(*inside.values())
    recur = len(outer) > 1 and len(inner) > 1 and 2 * sum(map(len, inside.values())) > len(inside) * len(inner) + 1
    if recur and (_are_numbered(outer) or not _are_numbered(inner)):
        first, second = (", ".join(sorted(names)[:4]) for names in (outer, inner))
        raise UserError(f"in {root}, either level could be the classes: {first}; or, inside those, {second}. {remedy}")


def _with_groups(images: list[ImageFile]) -> list[ImageFile]:
    """A class's subfolders are groups, from the first level at which there are several."""
    subfolders = defaultdict(set)
    for folders in {image.folders for image in images}:
        subfolders[folders[:2]].add(folders[2:])
    shared = {
        key: len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))
        for key, paths in subfolders.items()
    }

    def grouped(image: ImageFile) -> ImageFile:
        own = image.folders[2 + shared[image.folders[:2]] :]
        return replace(image, group=f"{image.folders[0]}/{image.split}/{own[0]}") if own else image

    return list(map(grouped, images))
