"""An opened image file to the 8-bit RGB picture that a viewer shows: upright, on white, at its own brightness.

What Pillow cannot read faithfully raises a ValueError that says why.
"""

import io
import re
import struct
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLESPERPIXEL

PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # a colour profile can be larger than Pillow's 1 MB
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1
REMEDY = "save it as an 8-bit PNG"

# A model predicts from files as they were read for its training, so each way of reading keeps its number.
PLAIN = 1  # for the benchmarks: upright and on white
DECLARED = 2  # also by the file's colour profile and bit depth
FAITHFUL = 3  # also by the tags that say which value is white or transparent, and whether alpha is a band


def has_deep_pixels(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_stored_deep(image: Image.Image) -> bool:
    """Whether a file has over 8 bits a channel. Pillow keeps only the top 8 of colour, so ask before loading."""
    if has_deep_pixels(image) or image.info.get("bits", 8) > 8:
        return True
    if image.format == "PPM":
        return any(tile.codec_name == "ppm" and tile.args[-1] > 255 for tile in image.tile)  # type: ignore[attr-defined]
    return any(re.search(r";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", ()))


def refuse_partial_reads(image: Image.Image) -> None:
    if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's MPO adds previews
        size = image.size
        image.seek(1)
        is_preview = image.width < size[0]
        image.seek(0)
        if not is_preview:
            raise ValueError("it has several pages or frames; save the one that matters as a file of its own")
    tags = getattr(image, "tag_v2", {})
    bands = tags.get(SAMPLESPERPIXEL, 1)
    if bands > len(image.getbands()) and tags.get(PHOTOMETRIC_INTERPRETATION) in (0, 1):
        raise ValueError(f"it has {bands} bands that are not RGB; choose one or three, and {REMEDY}")
    if bands > 1 and tags.get(PLANAR_CONFIGURATION) == 2 and max(tags[BITSPERSAMPLE]) > 8:
        raise ValueError(f"it holds 16-bit colour band by band; {REMEDY}")


def declarations(image: Image.Image) -> dict[str, int]:
    """What a TIFF's tags say of its values, to be kept in `info`: a copy of an image loses the tags."""
    tags = getattr(image, "tag_v2", {})
    if BITSPERSAMPLE not in tags:
        return {}
    return {"bits": tags[BITSPERSAMPLE][0], "white_is_zero": tags.get(PHOTOMETRIC_INTERPRETATION) == 0}


def declared_white(image: Image.Image, values: np.ndarray) -> float:
    if image.mode == "F":
        if values.min() < -FLOAT_OVERSHOOT or values.max() > 1 + FLOAT_OVERSHOOT:
            raise ValueError(f"its floating-point values are outside 0 to 1; {REMEDY}")
        return 1
    bits = image.info.get("bits", 16)
    if bits > 16 or values.min() < 0 or values.max() >= 2**bits:
        raise ValueError(f"its signed or 32-bit values declare no white; {REMEDY}")
    return 2**bits - 1


def guessed_white(image: Image.Image, values: np.ndarray) -> float:
    """As the models of format 1 were trained."""
    if values.min() < 0 or values.max() > 65535:
        raise ValueError(f"its values are outside 0 to 65535; {REMEDY}")
    if image.mode.startswith("I;16") or values.max() > 255:
        return 65535
    return 1 if image.mode == "F" and values.max() <= 1 else 255


@lru_cache(16)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile changes nothing, or is damaged and so ignored by viewers too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.frombytes(mode, (256, 1), np.random.RandomState(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if abs(change).max() > 2 else None


def in_eight_bits(image: Image.Image, viewer: int) -> Image.Image:
    """A greyscale image of more bits, with its transparency."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = guessed_white(image, values) if viewer == PLAIN else declared_white(image, values)
    levels = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    if viewer == FAITHFUL and image.info.get("white_is_zero"):  # Pillow inverts only up to 8 bits
        levels = 255 - levels
    if viewer == FAITHFUL and "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def is_another_band(opacity: Image.Image, colours: Image.Image) -> bool:
    """Whether alpha holds a measurement such as infrared: it neither shows a whole picture nor cuts one out."""
    counts = np.array(opacity.histogram()) / (opacity.width * opacity.height)
    cuts_out = 0.2 < counts[0] < 1
    holds_a_picture = np.ptp(colours.getextrema(), axis=1).max() > 8
    return bool(counts[255] < 0.02 and holds_a_picture and not cuts_out)


def as_viewed(image: Image.Image, viewer: int) -> Image.Image:
    """It may change `image`."""
    if viewer != PLAIN:
        refuse_partial_reads(image)
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # sound pixels beside unreadable EXIF
        ImageOps.exif_transpose(image, in_place=True)
    profile = None if viewer == PLAIN else image.info.get("icc_profile")
    if has_deep_pixels(image):
        image = in_eight_bits(image, viewer)
    opacity = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    if profile:
        mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")
        transform = to_srgb(profile, mode)
        if transform:
            image = transform.apply(image.convert(mode))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if opacity is None or (viewer == FAITHFUL and is_another_band(opacity, image)):
        return image
    image = image.copy()
    image.putalpha(opacity)
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if viewer != PLAIN and np.ptp(opacity.getextrema()) > 64 and np.min(image.getextrema()) > 239:
        raise ValueError("it is white on transparency, and so blank on white; save it on a dark background")
    return image
