"""Which of a folder's levels are its domains, its classes and its groups."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

from domaingen.data.folders import LAYOUT, SPLIT_NAMES, ImageFile, fold, normal, note_ignored, shared_length, walk
from domaingen.data.lists import apply_lists
from domaingen.data.table import are_ids, refuse_if_it_holds_the_labels
from domaingen.errors import UserError

MASK_WORD = r"(?:masks?|seg|segmentations?|labels?|annotations?|gt|ground[ _-]?truth)"
MASK_FOLDER = re.compile(rf"(?:.*[ _-])?{MASK_WORD}")
MASK_ENDING = re.compile(rf"[ _.-]{MASK_WORD}(?:[ _-]?\d+)?$")
IMAGE_FOLDERS = ("images", "image", "imgs", "img")
HELD_OUT = "|".join(name for name, split in SPLIT_NAMES.items() if split != "train")
NOT_A_CLASS = re.compile(rf"(?:{HELD_OUT}|unlabell?ed|unsorted)[ _-]?(?:set|data|images?|imgs?|files|\d*)")


def scan(root: Path, depth: int = 2) -> list[ImageFile]:
    """Every labelled image under `root`, whose `folders` then start with `depth` levels: domain and class."""
    found = walk(os.path.realpath(root), read_splits=True)
    images = _without_masks(found.images)
    if not images:
        raise UserError(f"{root} holds no images. Expected {LAYOUT}.")
    images = _without_unlabelled_tests(images)
    while True:  # peel off `images/`, or the folder that unzipping adds
        labelled = [image for image in images if len(image.folders) >= depth]
        deeper = sum(len(image.folders) > depth for image in labelled)
        if len({image.folders[0] for image in labelled}) != 1 or 2 * deeper <= len(labelled):
            break
        images = [replace(image, folders=image.folders[1:]) for image in images]
    is_shallow = 2 * len(labelled) <= len(images)
    if is_shallow or (depth == 2 and _are_classes_of_groups(labelled)):  # class folders alone are one domain
        images = [replace(image, folders=(normal(root.resolve().name), *image.folders)) for image in images]
        labelled = [image for image in images if len(image.folders) >= depth]
    labelled = _unwrap_domains(labelled) if depth == 2 else labelled
    class_of_path = {image.path: "" for image in images} | {image.path: image.folders[depth - 1] for image in labelled}
    for table in sorted(found.tables, key=os.path.getsize, reverse=True):
        refuse_if_it_holds_the_labels(table, class_of_path)
    if 2 * len(labelled) <= len(images):
        raise UserError(f"{root} has too few folder levels (see {images[0].path}). Expected {LAYOUT}.")
    note_ignored([image.path for image in images if len(image.folders) < depth], "outside the class folders")
    found.note_others()
    _refuse_a_split_as_a_class(root, {image.folders[depth - 1] for image in labelled})
    if depth == 1:
        return labelled
    _refuse_unclear_levels(root, {image.folders for image in labelled})
    class_folders = {os.path.dirname(image.path) for image in labelled}
    lists = [(path, split) for path, split in found.lists if str(path.parent) not in class_folders]
    return _with_groups(apply_lists(labelled, lists) if lists else labelled)


def _are_classes_of_groups(images: list[ImageFile]) -> bool:
    """As in benign/patient_7: the second level holds ids, and most of them occur in one branch alone."""
    branches = {(image.folders[0], fold(image.folders[1])) for image in images}
    occurrences = Counter(name for _, name in branches)
    recurring = sum(count > 1 for count in occurrences.values())
    has_several_branches = len({outer for outer, _ in branches}) > 1
    return has_several_branches and are_ids(set(occurrences)) and 2 * recurring < len(occurrences)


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
    known = set(stems)
    kept = []
    masks = []
    for image, stem in zip(images, stems, strict=True):
        ending = MASK_ENDING.search(stem[-24:])
        if image.folders in mask_folders or (ending and stem.removesuffix(ending[0]) in known):
            masks.append(image.path)
        else:
            kept.append(image)
    note_ignored(masks, "that are masks of the images")
    return kept


def _without_unlabelled_tests(images: list[ImageFile]) -> list[ImageFile]:
    """Leaves out test images that lack the class folders of the training images, as in a competition's download."""
    depth = min((len(image.folders) for image in images if image.split == "train"), default=0)
    unlabelled = [image.path for image in images if image.split == "test" and len(image.folders) < depth]
    note_ignored(unlabelled, "that are test images without a class")
    ignored = set(unlabelled)
    return [image for image in images if image.path not in ignored]


def _refuse_a_split_as_a_class(root: Path, classes: set[str]) -> None:
    """`train` may be a class, and then `test` may be one too."""
    if "train" in map(fold, classes):
        return
    for name in sorted(classes):
        if NOT_A_CLASS.fullmatch(fold(name)):
            raise UserError(
                f"in {root}, the folder '{name}' stands beside the class folders, and seems to hold images without "
                "labels. Move it elsewhere, or rename it if it is a class."
            )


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
    classes = defaultdict[str, set[str]](set)
    inside = defaultdict[tuple[str, str], set[str]](set)
    for domain, name, *deeper in layout:
        classes[domain].add(fold(name))
        inside[domain, name] |= set(map(fold, deeper[:1]))
    if len(classes) > 1 and max(Counter(chain(*classes.values())).values()) == 1:
        raise UserError(
            f"no two domains of {root} share a class: are {', '.join(sorted(classes)[:4])} the classes? {remedy}"
        )
    outer = set().union(*classes.values())
    inner = set().union(*inside.values())
    recur = len(outer) > 1 and len(inner) > 1 and 2 * sum(map(len, inside.values())) > len(inside) * len(inner) + 1
    if recur and (_are_numbered(outer) or not _are_numbered(inner)):
        first, second = (", ".join(sorted(names)[:4]) for names in (outer, inner))
        raise UserError(f"in {root}, either level could be the classes: {first}; or, inside those, {second}. {remedy}")


def _with_groups(images: list[ImageFile]) -> list[ImageFile]:
    """A class's subfolders are groups, from the first level at which there are several. One name is one group."""
    layout = {image.folders for image in images}
    subfolders = defaultdict(set)
    for folders in layout:
        subfolders[folders[:2]].add(folders[2:])
    shared_levels = {key: shared_length(paths) for key, paths in subfolders.items()}
    group_of = {}
    for folders in layout:
        own = folders[2 + shared_levels[folders[:2]] :]
        group_of[folders] = fold(own[0]) if own else ""
    # A class's only subfolder is a group if that name is one elsewhere.
    names = set(group_of.values())
    if names == {""}:
        return images
    for folders in layout:
        if not group_of[folders]:
            group_of[folders] = next((fold(name) for name in folders[2:] if fold(name) in names), "")
    return [replace(image, group=group_of[image.folders]) for image in images]
