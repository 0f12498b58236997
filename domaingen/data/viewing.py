"""An opened image file to the 8-bit RGB picture that a viewer shows: upright, on white, at its own brightness.

What Pillow cannot read faithfully raises a ValueError that says why.
"""

import io
import struct
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLESPERPIXEL

PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # a colour profile can be larger than Pillow's 1 MB
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1
REMEDY = "save it as an 8-bit PNG"


def has_deep_pixels(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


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


def declared_bits(image: Image.Image) -> int:
    return image.info.get("bits") or getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, (16,))[0]


def declared_white(image: Image.Image, values: np.ndarray) -> float:
    if image.mode == "F":
        if values.min() < -FLOAT_OVERSHOOT or values.max() > 1 + FLOAT_OVERSHOOT:
            raise ValueError(f"its floating-point values are outside 0 to 1; {REMEDY}")
        return 1
    bits = declared_bits(image)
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


def as_viewed(image: Image.Image, as_declared: bool) -> Image.Image:
    """It may change `image`. Without `as_declared`, the file's colour profile and bit depth are not consulted."""
    if as_declared:
        refuse_partial_reads(image)
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # sound pixels beside unreadable EXIF
        ImageOps.exif_transpose(image, in_place=True)
    profile, opacity = image.info.get("icc_profile") if as_declared else None, None
    if has_deep_pixels(image):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = (declared_white if as_declared else guessed_white)(image, values)
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        opacity = (image := image.convert("RGBA")).getchannel("A")
    if profile:
        mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")
        if transform := to_srgb(profile, mode):
            image = transform.apply(image.convert(mode))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if opacity:
        image = image.copy()
        image.putalpha(opacity)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        if as_declared and np.ptp(opacity.getextrema()) > 64 and np.min(image.getextrema()) > 239:
            raise ValueError("it is white on transparency, and so blank on white; save it on a dark background")
    return image
