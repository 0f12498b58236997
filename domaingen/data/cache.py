"""A domain's files, decoded once into a memory-mapped array."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from domaingen.data.images import Decoded, Facts, Preprocessing, decode_all, decode_in_chunks
from domaingen.errors import UserError, progress_bar
from domaingen.fingerprint import cache_key
from domaingen.storage import atomic_write, digest, exclusive, stamp, write_json


def cached(paths: Sequence[str], owner: str, preprocessing: Preprocessing, cache_dir: Path) -> Decoded:
    """`owner` names the domain, whose outdated cache this one replaces."""
    folder = cache_dir / f"{digest([owner, asdict(preprocessing)])}-{preprocessing.size}px"
    key = digest([cache_key(Preprocessing.__module__), PIL.__version__, paths, *map(stamp, paths)])
    array = folder / f"{key}.u8"
    index = folder / f"{key}.json"
    shape = (len(paths), preprocessing.channels, preprocessing.size, preprocessing.size)
    with exclusive(folder):
        about = _sound_index(index, array, paths, preprocessing)
        if not about:
            for outdated in (*folder.glob("*.json"), *folder.glob("*.u8")):
                outdated.unlink()
            free = shutil.disk_usage(folder).free
            if prod(shape) > free:
                raise UserError(
                    f"the decoded images of {owner} need {prod(shape) / 1e6:,.0f} MB, and {cache_dir} has "
                    f"{free / 1e6:,.0f} MB free. Choose another --cache-dir or a smaller --image-size."
                )
            about = _build(paths, preprocessing, array, f"decoding {Path(owner).name}")
            write_json(index, [about, digest(about)], indent=None)
        pixels = np.memmap(array, np.uint8, "r", shape=shape)
    return Decoded(pixels, [Facts(*facts) for facts in about["facts"]], dict(about["errors"]))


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
