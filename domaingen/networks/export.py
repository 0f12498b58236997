"""A network as one ONNX file that takes RGB images of any size."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from domaingen.errors import UserError
from domaingen.fast.winograd import WinogradConv2d
from domaingen.hardware import PIP
from domaingen.networks.network import Network
from domaingen.storage import atomic_write

LUMA = (0.299, 0.587, 0.114)
MAX_BYTES = 2_000_000_000  # of one ONNX file


def triangle(x: Tensor) -> Tensor:
    return (1 - x.abs()).clamp(min=0)


def cubic(x: Tensor) -> Tensor:
    """Keys' kernel, with a = -0.5."""
    x = x.abs()
    near = (1.5 * x - 2.5) * x * x + 1
    far = ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


class FromImages(nn.Module):
    """Resizes as Pillow does, which ONNX's own Resize does not: across, then down, rounding each time."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.preprocessing = network.preprocessing

    def resizing(self, length: int, longer: Tensor) -> Tensor:
        """The (size, length) matrix for one axis. Its rows for the black bars are zero."""
        size = self.preprocessing.size
        kernel = cubic if self.preprocessing.interpolation == "bicubic" else triangle
        source = torch.arange(length) + 0.5
        own = torch.ones(length).sum()
        filled = (own * size / longer).floor().clamp(min=1) if self.preprocessing.pad else torch.tensor(float(size))
        place = torch.arange(size)[:, None] - ((size - filled) / 2).floor() + 0.5
        weights = kernel((source - place * own / filled) / (own / filled).clamp(min=1))
        is_inside = (place > 0) & (place < filled)
        return weights * is_inside / weights.sum(1, keepdim=True).clamp(min=1e-6)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[1:3]
        longer = torch.maximum(torch.ones(height).sum(), torch.ones(width).sum())
        pixels = images.float().permute(0, 3, 1, 2)  # TensorRT wants uint8 cast before anything else
        x = as_levels(pixels @ self.resizing(width, longer).T)
        x = as_levels(self.resizing(height, longer) @ x)
        if self.preprocessing.channels == 1:
            x = as_levels((x * torch.tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True))
        probabilities, unfamiliar = self.network.answer(self.network.observe(x))
        return (probabilities,) if unfamiliar is None else (probabilities, unfamiliar)


def as_levels(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)


def export_onnx(network: Network, path: Path) -> None:
    """In fp32. It changes `network`."""
    try:
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass  # it comes with onnxscript
    except ImportError:
        raise UserError(f"--export needs two more packages: {PIP} install onnx onnxscript") from None
    if sum(weight.nbytes for weight in network.parameters()) > MAX_BYTES:
        raise UserError("an ONNX file holds at most 2 GB, and this network is larger")
    network.precision = "fp32"
    for layer in network.modules():
        if isinstance(layer, WinogradConv2d):
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's notes are for its own developers
        program = torch.onnx.export(
            FromImages(network.for_inference()).eval(),
            (torch.zeros(2, 37, 41, 3, dtype=torch.uint8),),
            input_names=["images"],
            output_names=["probabilities", "unfamiliar"] if network.summary else ["probabilities"],
            dynamic_shapes=[{0: "N", 1: "H", 2: "W"}],
            verbose=False,
        )
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(network.spec.classes, ensure_ascii=False)
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())
