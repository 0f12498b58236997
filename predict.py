"""Labels images with a trained model. Writes CSV to standard output: path,label,confidence.

python predict.py runs/RUN/best.pt photo.jpg more_photos/
"""

from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import COUNT

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="a run's best.pt, or its folder")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--top-k", type=COUNT, default=1, help="add label_2, confidence_2 and so on (default: 1)")
    parser.add_argument("--features", type=Path, metavar="FILE.npy", help="save a row of features per row of CSV")
    parser.add_argument("--batch-size", type=COUNT, help="(default: by device and image size)")
    add_options(parser, ["device"], default="auto")
    arguments = parser.parse_args()

import csv
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from checkpoints import load_network
from domaingen.data.folders import walk
from domaingen.data.images import decode_in_chunks
from domaingen.errors import UserError, clear_errors, note
from domaingen.hardware import has_bf16, inference_batch_size, pick_device, tune, upload
from domaingen.storage import as_cell, atomic_write


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    probabilities: np.ndarray  # in the order of `Predictor.classes`
    features: np.ndarray


class Unreadable(NamedTuple):
    path: str
    reason: str


class Predictor:
    """A checkpoint, with the preprocessing that it was trained with. `network` is the torch module."""

    def __init__(self, checkpoint: str | Path, device: str = "auto") -> None:
        checkpoint, self.device = Path(checkpoint), pick_device(device)
        path = checkpoint / "best.pt" if checkpoint.is_dir() else checkpoint
        self.network = load_network(path).fold_batch_norms().to(self.device)
        self.network.bf16 &= has_bf16(self.device)
        self.classes = self.network.spec.classes

    def __call__(self, *inputs: str | Path) -> list[Prediction]:
        """Predictions for image files and folders. An unreadable image raises; `stream` reports it and goes on."""
        predictions = []
        for item in self.stream(image_paths(inputs)):
            if isinstance(item, Unreadable):
                raise UserError(f"cannot read {item.path}: {item.reason}")
            predictions.append(item)
        return predictions

    def stream(self, paths: Sequence[str], batch_size: int | None = None) -> Iterator[Prediction | Unreadable]:
        """One item for each path, in order, with memory that does not grow with their number."""
        spec, remaining = self.network.spec, iter(paths)
        if not self.network.is_image:
            raise UserError("this model was trained on precomputed features, so it cannot label image files")
        batch_size = batch_size or inference_batch_size(self.device, spec.image_size)
        overlap = self.device.type != "cpu"  # there, a decoding thread would stall the network's own
        for chunk in decode_in_chunks(paths, spec.input_shape[1], spec.input_shape[0], batch_size, overlap):
            with torch.no_grad():
                features = self.network.features(upload(chunk.pixels, self.device))
                probabilities = self.network.classify(features).softmax(1)
            for row, (shares, vector) in enumerate(
                zip(probabilities.cpu().numpy(), features.cpu().numpy(), strict=True)
            ):
                if row in chunk.errors:
                    yield Unreadable(next(remaining), chunk.errors[row])
                else:
                    yield Prediction(
                        next(remaining), self.classes[shares.argmax()], float(shares.max()), shares, vector
                    )


def image_paths(inputs: Sequence[str | Path]) -> list[str]:
    paths = []
    for given in map(str, inputs):
        if not os.path.isdir(given):
            paths.append(given)
            continue
        found = walk(given, read_splits=False)
        if not found.images:
            raise UserError(f"{given} holds no images")
        found.note_others()
        paths += [image.path for image in found.images]
    return paths


def _write_npy_header(file: BinaryIO, rows: int, width: int) -> None:
    """NumPy pads it so that the row count can be filled in afterwards."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})


def write_predictions(
    checkpoint: Path, inputs: list[Path], top_k: int, features: Path | None, batch_size: int | None, device: str
) -> None:
    if features and features.suffix != ".npy":
        raise UserError(f"--features takes the name of a .npy file to write, not {features}")
    predictor = Predictor(checkpoint, device)
    tune(predictor.device, predictor.network.bf16)
    paths, labelled, width = image_paths(inputs), 0, predictor.network.feature_dim
    top_k = min(top_k, len(predictor.classes))
    table = csv.writer(sys.stdout, lineterminator="\n")
    with ExitStack() as stack:
        if array := features and stack.enter_context(atomic_write(features)):
            _write_npy_header(array, 0, width)
        suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
        table.writerow(["path", *(column + suffix for suffix in suffixes for column in ("label", "confidence"))])
        for item in predictor.stream(paths, batch_size):
            if isinstance(item, Unreadable):
                note(f"cannot read {item.path}: {item.reason}")
                continue
            ranked = np.argsort(-item.probabilities, kind="stable")[:top_k]
            cells = (cell for c in ranked for cell in (predictor.classes[c], f"{item.probabilities[c]:.4f}"))
            table.writerow(map(as_cell, [item.path, *cells]))
            labelled += 1
            if array:
                array.write(item.features.astype("<f4").tobytes())
        if array:
            _write_npy_header(array, labelled, width)
    sys.stdout.flush()
    if labelled < len(paths):
        raise UserError(f"{len(paths) - labelled} of {len(paths)} image(s) could not be read; the rest are labelled")


if __name__ == "__main__":
    with clear_errors():
        write_predictions(**vars(arguments))
