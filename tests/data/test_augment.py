import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional

from domaingen.data import augment as module
from domaingen.data.augment import augment, choose
from domaingen.options import Options

JITTERS = (
    functional.adjust_brightness,
    functional.adjust_contrast,
    functional.adjust_saturation,
    functional.adjust_hue,
)


def one_at_a_time(pixels, choices):
    for image, box, flip, factors, order, is_grey in zip(pixels, *vars(choices).values(), strict=True):
        image = functional.resized_crop(image / 255, *box.tolist(), size=list(image.shape[1:]), antialias=True)
        image = functional.horizontal_flip(image) if flip else image
        for op in order:
            image = JITTERS[op](image, float(factors[op]))
        yield 255 * (functional.rgb_to_grayscale(image).expand_as(image) if is_grey else image)


@given(st.integers(0, 999), st.integers(4, 40), st.sampled_from([1, 3]), st.sampled_from([2, 256]))
def test_a_batch_agrees_with_torchvision_image_by_image(seed, side, channels, levels):
    rng = np.random.default_rng(seed)
    pixels = torch.from_numpy(
        (rng.integers(levels, size=(9, channels, side, side)) * (255 // (levels - 1))).astype(np.uint8)
    )
    pixels[0] = pixels[0, :1]  # grey has no hue
    choices = choose(rng, len(pixels), side, Options(greyscale=0.3))
    torch.testing.assert_close(
        augment(pixels, choices), torch.stack([*one_at_a_time(pixels, choices)]), rtol=0, atol=0.02
    )


def test_chunks_change_nothing(monkeypatch):
    pixels, choices = (
        torch.randint(256, (7, 3, 8, 8), dtype=torch.uint8),
        choose(np.random.default_rng(0), 7, 8, Options()),
    )
    whole = augment(pixels, choices)
    monkeypatch.setattr(module, "CPU_CHUNK_VALUES", 2 * 3 * 8 * 8)
    torch.testing.assert_close(augment(pixels, choices), whole, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("area", "jitter", "grey"), [(0.8, 0.4, 0), (0.7, 0.3, 0.1)])
def test_the_choices_are_drawn_as_torchvision_draws_them(area, jitter, grey):
    options = Options(crop_area=area, jitter=jitter, greyscale=grey)
    torch.manual_seed(0)
    image, ours = torch.empty(3, 224, 224), choose(np.random.default_rng(0), 2000, 224, options)
    theirs = np.array([RandomResizedCrop.get_params(image, (area, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    assert ks_2samp(ours.boxes, theirs).pvalue.min() > 0.01
    assert ours.flips.mean() == pytest.approx(0.5, abs=0.05)
    assert ours.factors.min(0) == pytest.approx([1 - jitter] * 3 + [-jitter], abs=0.01)
    assert ours.factors.max(0) == pytest.approx([1 + jitter] * 3 + [jitter], abs=0.01)
    assert ours.greys.mean() == pytest.approx(grey, abs=0.02)
    assert len(np.unique(ours.orders, axis=0)) == 24


def test_copies_of_one_image_come_out_different():
    pixels = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8).expand(20, -1, -1, -1)
    assert len(augment(pixels, choose(np.random.default_rng(0), 20, 16, Options())).unique(dim=0)) == 20
