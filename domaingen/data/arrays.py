"""Arrays and tensors, as callers hold images in memory, to pictures."""

import numpy as np
import torch
from PIL import Image

from domaingen.data.viewing import FLOAT_OVERSHOOT
from domaingen.errors import UserError

CHANNELS = (1, 3, 4)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    low = float(values.min())
    high = float(values.max())
    if values.dtype == np.uint16:
        white = 65535
    elif values.dtype.kind in "fb" and low >= -FLOAT_OVERSHOOT and high <= 1 + FLOAT_OVERSHOOT:
        white = 1
    elif low >= 0 and high <= 255 and np.array_equal(values, np.rint(values)):
        white = 255
    else:
        raise UserError(
            f"this array's values run from {low:g} to {high:g}. Give uint8, or floats from 0 to 1 that are not "
            "normalised: the model does that itself."
        )
    return np.rint(values.astype(np.float32).clip(0, white) * (255 / white)).astype(np.uint8)


def pictures_in(array: np.ndarray | torch.Tensor) -> list[Image.Image]:
    """One image or a batch: grey, RGB or RGBA. Where either end could be the channels, a tensor's come first."""
    is_tensor = isinstance(array, torch.Tensor)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 4:
        return [_picture(image, is_tensor) for image in array]
    return [_picture(array[..., None], False) if array.ndim == 2 else _picture(array, is_tensor)]


def _picture(values: np.ndarray, is_tensor: bool) -> Image.Image:
    first, last = (values.ndim == 3 and values.shape[axis] in CHANNELS for axis in (0, -1))
    if not ((first or last) and values.size):
        raise UserError(
            f"an array of shape {values.shape} is no image. Give (H, W), (H, W, C) or (C, H, W), or a batch."
        )
    if first and (is_tensor or not last):
        values = values.transpose(1, 2, 0)
    picture = Image.fromarray(_as_bytes(values[..., 0] if values.shape[-1] == 1 else values))
    if values.dtype == np.uint16:
        picture.info["bits"] = 16
    return picture
