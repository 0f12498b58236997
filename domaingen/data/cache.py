"""A domain's files, decoded once into a memory-mapped array."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from domaingen.data.images import Decoded, Facts, Preprocessing, decode_all, decode_in_chunks
from domaingen.errors import UserError, note, progress_bar
from domaingen.fingerprint import cache_key
from domaingen.storage import atomic_write, digest, exclusive, stamp, write_json

LARGE_BYTES = 5e9


def cached(paths: Sequence[str], owner: str, preprocessing: Preprocessing, cache_dir: Path) -> Decoded:
    """`owner` names the domain, whose outdated cache this one replaces."""
    folder = _folder_of(owner, preprocessing, cache_dir)
    key = digest([cache_key(Preprocessing.__module__), PIL.__version__, paths, *map(stamp, paths)])
    array = folder / f"{key}.u8"
    index = folder / f"{key}.json"
    shape = (len(paths), preprocessing.channels, preprocessing.size, preprocessing.size)
    with exclusive(folder):
        about = _sound_index(index, array, paths, preprocessing)
        if not about:
            for outdated in (*folder.glob("*.json"), *folder.glob("*.u8")):
                outdated.unlink()
            require_room([(paths, owner)], preprocessing, cache_dir, is_announced=False)
            about = _build(paths, preprocessing, array, f"decoding {Path(owner).name}")
            write_json(index, [about, digest(about)], indent=None)
        pixels = np.memmap(array, np.uint8, "r", shape=shape)
    return Decoded(pixels, [Facts(*facts) for facts in about["facts"]], dict(about["errors"]))


def _folder_of(owner: str, preprocessing: Preprocessing, cache_dir: Path) -> Path:
    return cache_dir / f"{digest([owner, asdict(preprocessing)])}-{preprocessing.size}px"


def require_room(
    domains: Sequence[tuple[Sequence[str], str]],
    preprocessing: Preprocessing,
    cache_dir: Path,
    is_announced: bool = True,
) -> None:
    """Before any of these (paths, owner) are decoded, it says how much they will take, or that they cannot fit."""
    needed = 0
    for paths, owner in domains:
        stored = sum(path.stat().st_size for path in _folder_of(owner, preprocessing, cache_dir).glob("*.u8"))
        needed += max(0, len(paths) * preprocessing.channels * preprocessing.size**2 - stored)
    if not needed:
        return
    cache_dir.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache_dir).free
    sizes = f"the decoded images need {_in_words(needed)}, and {cache_dir} has {_in_words(free)} free"
    if needed > free:
        raise UserError(f"{sizes}. Choose another --cache-dir, a smaller --image-size, or --max-images.")
    if is_announced and needed > LARGE_BYTES:
        note(f"note: {sizes}")


def _in_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def _sound_index(index: Path, array: Path, paths: Sequence[str], preprocessing: Preprocessing) -> dict[str, Any] | None:
    """None if either file has been touched since it was written, or an unreadable image has become readable."""
    try:
        about, checksum = json.loads(index.read_bytes())
    except (FileNotFoundError, ValueError, TypeError):
        return None
    if digest(about) != checksum or about["stamp"] != stamp(array):
        return None
    are_still_unreadable = all(decode_all([paths[row]], preprocessing).errors for row, _ in about["errors"])
    return about if are_still_unreadable else None


def _build(paths: Sequence[str], preprocessing: Preprocessing, array: Path, title: str) -> dict[str, Any]:
    facts: list[Facts] = []
    errors = []
    # Written as a stream: a full disk is then an error, where a writable map would be a SIGBUS.
    with atomic_write(array) as file, progress_bar(total=len(paths), desc=title, unit="img", leave=False) as bar:
        for chunk in decode_in_chunks(paths, preprocessing):
            errors += [(len(facts) + row, reason) for row, reason in chunk.errors.items()]
            facts += chunk.facts
            file.write(chunk.pixels.data)
            bar.update(len(chunk.facts))
    return {"facts": facts, "errors": errors, "stamp": stamp(array)}
