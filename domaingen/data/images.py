"""Image files, and images in memory, to uint8 arrays."""

import hashlib
import io
import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from domaingen.data.viewing import FAITHFUL, as_viewed, declarations, is_stored_deep

MAX_PIXELS = 120_000_000
FILES_PER_TASK = 32
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")
END_OF_JPEG = b"\xff\xd9"
TOO_FEW_BITS = (
    "nearly black or blank, from using a small part of the bit depth, as 12-bit values in a 16-bit file do. "
    "Scale the values to the full range."
)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here

Picture = str | Path | bytes | Image.Image


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input."""

    size: int
    channels: int = 3
    interpolation: str = "bilinear"
    pad: bool = False
    viewer: int = FAITHFUL  # see viewing.py
    completes_jpegs: bool = False  # whether one whose end is cut off is read as far as it goes
    fingerprints: bool = True  # prediction needs no hashes


class Facts(NamedTuple):
    """What decoding learns of an image, beside its pixels."""

    picture: str = ""  # a hash of it before it is resized
    file: str = ""  # a hash of its bytes, which no image size changes
    deep: bool = False  # it has over 8 bits a channel
    faint: bool = False  # it is deep, and uses so little of its range that 8 bits show next to nothing


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # (N, C, size, size) uint8; zeros where a file is unreadable
    facts: list[Facts]
    errors: dict[int, str] = field(default_factory=dict)  # row -> why it is unreadable

    @property
    def hashes(self) -> list[str]:
        return [facts.picture for facts in self.facts]

    def take(self, rows: np.ndarray) -> "Decoded":
        return Decoded(self.pixels[rows], [self.facts[row] for row in rows])


def short_hash(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()[:16]


def to_square(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    size = preprocessing.size
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    if not preprocessing.pad:
        return image if image.size == (size, size) else image.resize((size, size), resampling)
    width, height = (max(1, side * size // max(image.size)) for side in image.size)
    square = Image.new("RGB", (size, size))
    square.paste(image.resize((width, height), resampling), ((size - width) // 2, (size - height) // 2))
    return square


def decode(source: Picture, preprocessing: Preprocessing) -> tuple[Image.Image, Facts]:
    content = b""
    if isinstance(source, ImageFile) and source.tile and source.filename and source.tell() == 0:
        source = os.fsdecode(source.filename)  # it was opened and never loaded, so it is still that file
    if isinstance(source, Image.Image):
        file = source.copy()
        file.info.update(declarations(source).items())
    else:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        file = Image.open(
            io.BytesIO(content + END_OF_JPEG if preprocessing.completes_jpegs else content), formats=FORMATS
        )
        file.info.update(declarations(file).items())
    if file.width * file.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    file.draft(
        None, (4 * preprocessing.size, 4 * preprocessing.size)
    )  # a large JPEG decodes faster at a fraction of its size
    deep = is_stored_deep(file)
    image = as_viewed(file, preprocessing.viewer)
    facts = Facts(deep=deep, faint=deep and is_faint(image))
    if preprocessing.fingerprints:
        facts = facts._replace(
            picture=short_hash(repr(image.size).encode() + image.tobytes()), file=short_hash(content)
        )
    return to_square(image, preprocessing), facts


def is_faint(image: Image.Image) -> bool:
    levels = np.array(image.getextrema())
    return bool(levels.max() <= 64 or np.ptp(levels) <= 8)


def use_too_few_bits(facts: Sequence[Facts]) -> bool:
    """One dark image may be a dark scene. If nearly all of a set's deep images are, their values are not scaled."""
    return sum(image.faint for image in facts) > 0.9 * sum(image.deep for image in facts)


def decode_all(sources: Sequence[Picture], preprocessing: Preprocessing) -> Decoded:
    count = len(sources)
    size = preprocessing.size
    decoded = Decoded(np.zeros((count, preprocessing.channels, size, size), np.uint8), [Facts()] * count)
    for row, source in enumerate(sources):
        try:
            image, decoded.facts[row] = decode(source, preprocessing)
            raw = (image if preprocessing.channels == 3 else image.convert("L")).tobytes()
            decoded.pixels[row] = np.frombuffer(raw, np.uint8).reshape(size, size, -1).transpose(2, 0, 1)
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
    paths: Sequence[Picture], preprocessing: Preprocessing, chunk: int = FILES_PER_TASK, overlap: bool = True
) -> Iterator[Decoded]:
    """Decodes in order on every core, a bounded distance ahead. Without `overlap`, it pauses for the consumer."""
    # Tiny files spend their time in Python, where more threads only contend for the interpreter.
    workers = min(cpu_count(), 16) if preprocessing.size > 64 or typical_side(paths[:8]) > 64 else 1
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Decoded]] = deque()
        for start in range(0, len(paths), chunk):
            pending.append(pool.submit(decode_all, paths[start : start + chunk], preprocessing))
            if overlap and len(pending) > workers:
                yield pending.popleft().result()
            elif not overlap and len(pending) == workers:
                yield from [pending.popleft().result() for _ in range(workers)]
        while pending:
            yield pending.popleft().result()


def sample_sizes(paths: Sequence[Picture]) -> list[tuple[int, int]]:
    """The width and height of a sample of files, read from their headers."""
    sizes = []
    for path in paths[:: max(1, len(paths) // 64)]:
        if isinstance(path, str | Path):
            with suppress(Exception), Image.open(path, formats=FORMATS) as file:  # decoding reports a bad file
                sizes.append(file.size)
    return sizes


def typical_side(paths: Sequence[Picture]) -> int:
    """The median of the longer side."""
    return int(np.median([max(size) for size in sample_sizes(paths)] or 0))
