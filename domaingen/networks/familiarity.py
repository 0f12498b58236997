"""How unlike the sources an input is, from a small summary of their features that holds no image."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

COMPONENTS = (32, 128)  # of the features, and of a small network's texture
FAMILIAR_SHARE = 0.97  # of the sources' validation images
# The temperature grows as these powers of the distances. Texture counts less, as a CNN learns to ignore much of it.
CAUTION = (2.0, 0.5)
MAX_CAUTION = 50.0  # beyond it, rounding would lose the order of the classes


class Gaussians(nn.Module):
    """One for each group of images. They share a covariance: a few principal components, and equal noise elsewhere."""

    means: Tensor  # (groups, width)
    units: Tensor  # (width,): each feature is divided by its own
    components: Tensor  # (rank, width), of length 1
    shrinkage: Tensor  # (rank,): how much of each to remove, so that its spread is that of the noise
    typical: Tensor  # the median distance of source images that were not trained on

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name in ("means", "units", "components", "shrinkage", "typical"):
            self.register_buffer(name, tensors[name].float(), persistent=False)

    @classmethod
    def fit(cls, z: Tensor, groups: np.ndarray, z_unseen: Tensor, is_texture: bool) -> Self:
        units = z.std(0, correction=0) + 1e-3 if is_texture else torch.ones(z.shape[1])  # texture mixes several kinds
        names, labels = np.unique(groups, return_inverse=True)
        means = torch.stack([z[groups == name].mean(0) for name in names])
        _, singular_values, directions = torch.linalg.svd((z - means[labels]) / units, full_matrices=False)
        variances = singular_values.square()
        rank = max(1, min(COMPONENTS[is_texture], len(z) // 4, z.shape[1] // 2))
        noise = variances[rank:].sum() / max(1, z.shape[1] - rank) + 1e-6 * variances[0] + 1e-12
        shrinkage = 1 - (noise / variances[:rank].clamp(min=noise)).sqrt()
        tensors = {"means": means, "units": units, "components": directions[:rank], "shrinkage": shrinkage}
        gaussians = cls(**tensors, typical=torch.ones(()))
        gaussians.typical = gaussians(z_unseen).median().clamp(min=1e-6)
        return gaussians

    def forward(self, z: Tensor) -> Tensor:
        """Mahalanobis's distance to the nearest group (Lee et al., 2018), as a multiple of the typical one."""
        points = self.whitened(z)
        centres = self.whitened(self.means)
        squares = points.square().sum(1, keepdim=True) - 2 * points @ centres.T + centres.square().sum(1)
        return squares.amin(1).clamp(min=0).sqrt() / self.typical

    def whitened(self, z: Tensor) -> Tensor:
        z = (z - self.means.mean(0)) / self.units
        return z - (z @ self.components.T * self.shrinkage) @ self.components


class SourceSummary(nn.Module):
    """Gaussians for each of a network's views of an input. A checkpoint keeps them beside the weights, as `summary`."""

    limit: Tensor  # an input that is further away is unfamiliar

    def __init__(self, views: list[dict[str, Tensor]], limit: Tensor) -> None:
        super().__init__()
        self.views = nn.ModuleList(Gaussians(**tensors) for tensors in views)
        self.register_buffer("limit", limit.float(), persistent=False)

    @classmethod
    def fit(cls, views: list[Tensor], labels: np.ndarray, domains: np.ndarray, unseen: list[Tensor]) -> Self:
        """`views` are of training images of every class, and `unseen` of other images of the sources."""
        summary = cls([], torch.ones(()))
        groups = (labels, labels * (domains.max() + 1) + domains)  # texture differs between the sources too
        summary.views.extend(map(Gaussians.fit, views, groups, unseen, (False, True)))
        summary.limit = limit_for(summary(unseen))
        return summary

    def as_stored(self) -> dict[str, Any]:
        views = [{name: value.cpu().clone() for name, value in view.named_buffers()} for view in self.views]
        return {"views": views, "limit": self.limit.cpu()}

    def forward(self, views: list[Tensor]) -> Tensor:
        """(N, views) distances."""
        return torch.stack([gaussians(z) for gaussians, z in zip(self.views, views, strict=True)], dim=1)

    def are_unfamiliar(self, distances: Tensor) -> Tensor:
        """Where there is texture, it decides."""
        return distances[:, -1] > self.limit


def picture_statistics(pixels: Tensor) -> Tensor:
    """What a network may learn to ignore: the colours, their layout, and how much detail there is, and where."""
    x = interpolate(pixels, (32, 32), mode="bilinear")
    if x.shape[1] == 3:
        red, green, blue = x.unbind(1)
        x = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], dim=1)
    statistics = [x.mean((2, 3)), x.amin((2, 3)), x.amax((2, 3)), log_strength(x), avg_pool2d(x, 8).flatten(1)]
    for margin in (2, 8):  # an object has its detail at the centre, and a landscape everywhere
        statistics += detail(x[:, :, margin:-margin, margin:-margin])
    for _ in range(4):  # scales
        statistics += detail(x)
        x = avg_pool2d(x, 2)
    return torch.cat(statistics, dim=1)


def detail(x: Tensor) -> list[Tensor]:
    """How much neighbouring pixels differ, downwards and across."""
    return [log_strength(x[:, :, 1:] - x[:, :, :-1]), log_strength(x[..., 1:] - x[..., :-1])]


def log_strength(x: Tensor) -> Tensor:
    """Of each channel. The floor is about the rounding of a pixel's value."""
    return (x.abs().mean((2, 3)) + 0.2).log()


def limit_for(distances: Tensor) -> Tensor:
    return 1.001 * distances[:, -1].quantile(FAMILIAR_SHARE, interpolation="higher")  # the margin is for rounding


def caution(distances: Tensor) -> Tensor:
    """(N, 1) factors for the temperature, so that confidence falls where a distance exceeds the typical one."""
    factor = torch.ones_like(distances[:, :1])
    for view in range(distances.shape[1]):
        factor = factor * distances[:, view : view + 1].clamp(min=1) ** CAUTION[view]
    return factor.clamp(max=MAX_CAUTION)
