"""Image files to uint8 arrays, decoded once into a memory-mapped cache."""

import hashlib
import json
import os
import shutil
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joblib import cpu_count
from PIL import Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from domaingen.errors import UserError
from domaingen.storage import atomic_write, digest, exclusive, write_json

MAX_PIXELS = 120_000_000
DECODER_VERSION = 1  # raise it when `decode` gives other pixels, so that old caches are rebuilt
FILES_PER_TASK = 32
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # (N, C, size, size) uint8; zeros where a file is unreadable
    hashes: list[str]  # of each picture before it is resized
    errors: dict[int, str]  # row -> why it is unreadable


def as_viewed(image: Image.Image) -> Image.Image:
    """The 8-bit RGB picture that a viewer shows: upright, on white, at its own brightness."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        sixteen_bits = image.mode.startswith("I;16") or values.max() > 255
        white = 65535 if sixteen_bits else 1 if image.mode == "F" and values.max() <= 1 else 255
        if values.min() < 0 or values.max() > white:
            raise ValueError("its values are outside 0 to 65535; save it as an 8- or 16-bit image")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(path: str | Path, size: int, channels: int = 3) -> tuple[np.ndarray, str]:
    """One file as (channels, size, size) pixels, and the hash of its picture."""
    with Image.open(path, formats=FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        file.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a fraction of its size
        image = as_viewed(file)
        raw = image.tobytes()
        picture = hashlib.sha1(repr(image.size).encode() + raw, usedforsecurity=False).hexdigest()[:16]
        if (*image.size, channels) != (size, size, 3):
            raw = (
                image.resize((size, size), Image.Resampling.BILINEAR).convert("RGB" if channels == 3 else "L").tobytes()
            )
    return np.frombuffer(raw, np.uint8).reshape(size, size, channels).transpose(2, 0, 1), picture


def decode_all(paths: Sequence[str], size: int, channels: int = 3) -> Decoded:
    decoded = Decoded(np.zeros((len(paths), channels, size, size), np.uint8), [""] * len(paths), {})
    for row, path in enumerate(paths):
        try:
            decoded.pixels[row], decoded.hashes[row] = decode(path, size, channels)
        except Image.DecompressionBombError:
            decoded.errors[row] = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
        except UnidentifiedImageError:
            decoded.errors[row] = "empty, or not in a supported format; save it as PNG or JPEG"
        except MemoryError:  # the machine's fault, which must not be cached as the file's
            raise
        except Exception as error:  # damaged files raise many kinds
            decoded.errors[row] = str(error)
    return decoded


def decode_in_chunks(
    paths: Sequence[str], size: int, channels: int = 3, chunk: int = FILES_PER_TASK, overlap: bool = True
) -> Iterator[Decoded]:
    """Decodes in order on every core, a bounded distance ahead. Without `overlap`, it pauses for the consumer."""
    # Tiny files spend their time in Python, where more threads only contend for the interpreter.
    workers = min(cpu_count(), 16) if size > 64 or typical_side(paths[:8]) > 64 else 1
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Decoded]] = deque()
        for start in range(0, len(paths), chunk):
            pending.append(pool.submit(decode_all, paths[start : start + chunk], size, channels))
            if overlap and len(pending) > workers:
                yield pending.popleft().result()
            elif not overlap and len(pending) == workers:
                yield from [pending.popleft().result() for _ in range(workers)]
        while pending:
            yield pending.popleft().result()


def typical_side(paths: Sequence[str]) -> int:
    """The median of the longer side over a sample of files, read from their headers."""
    sides = []
    for path in paths[:: max(1, len(paths) // 64)]:
        try:
            with Image.open(path, formats=FORMATS) as file:
                sides.append(max(file.size))
        except Exception:  # decoding reports it, with the others
            continue
    return int(np.median(sides)) if sides else 0


def _stamp(path: str) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:  # a broken link; decoding reports it
        return (path,)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns  # ctime: copies can keep their mtime


def cached(paths: Sequence[str], owner: str, size: int, cache_dir: Path) -> Decoded:
    """The files' pixels, memory-mapped. `owner` names the domain, whose outdated cache this one replaces."""
    folder = cache_dir / f"{digest(owner)}-{size}px"
    key = digest([DECODER_VERSION, *map(_stamp, paths)])
    array, index = folder / f"{key}.u8", folder / f"{key}.json"
    shape = (len(paths), 3, size, size)
    needed = int(np.prod(shape))
    with exclusive(folder):
        if not (index.exists() and array.exists() and array.stat().st_size == needed):
            for outdated in (*folder.glob("*.json"), *folder.glob("*.u8")):
                outdated.unlink()
            if needed > (free := shutil.disk_usage(folder).free):
                raise UserError(
                    f"the decoded images of {owner} need {needed / 1e6:,.0f} MB, and {cache_dir} has "
                    f"{free / 1e6:,.0f} MB free. Choose another --cache-dir or a smaller --image-size."
                )
            _build(paths, size, array, index, f"decoding {Path(owner).name}")
        about = json.loads(index.read_bytes())
        pixels = np.memmap(array, np.uint8, "r", shape=shape)
    return Decoded(pixels, about["hashes"], {int(row): reason for row, reason in about["errors"].items()})


def _build(paths: Sequence[str], size: int, array: Path, index: Path, title: str) -> None:
    hashes: list[str] = []
    errors: dict[int, str] = {}
    # Written as a stream: a full disk is then an error, where a writable map would be a SIGBUS.
    with atomic_write(array) as file, tqdm(total=len(paths), desc=title, unit="img", leave=False, delay=1) as bar:
        for chunk in decode_in_chunks(paths, size):
            errors |= {len(hashes) + row: reason for row, reason in chunk.errors.items()}
            hashes += chunk.hashes
            file.write(chunk.pixels.data)
            bar.update(len(chunk.hashes))
    write_json(index, {"hashes": hashes, "errors": errors})
