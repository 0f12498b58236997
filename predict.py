"""Labels images with a trained model. Writes CSV to standard output: path,label,confidence.

python predict.py runs/RUN/best.pt photo.jpg more_photos/
python predict.py runs/RUN/best.pt labelled_folder_or.csv --scores
python predict.py runs/RUN/best.pt --export model.onnx
"""

from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import COLUMNS, COUNT, Options

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="Use this best.pt, or the one in this run's folder.")
    parser.add_argument("inputs", type=Path, nargs="*", metavar="IMAGE_FOLDER_OR_CSV")
    parser.add_argument("--top-k", type=COUNT, default=1, help="Write this many labels for each image.")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--features", type=Path, metavar="FILE.npy", help="Save the features of each labelled image.")
    task.add_argument("--scores", action="store_true", help="Score labelled images by domain, as a run's target is.")
    task.add_argument("--export", type=Path, metavar="MODEL.onnx", help="Write the model for onnxruntime.")
    parser.add_argument("--batch-size", type=COUNT, help="Label this many at a time. The default suits the device.")
    for name in ("device", *COLUMNS):
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_intermixed_args()
    if bool(arguments.inputs) == bool(arguments.export):
        parser.error("give either images, folders or tables to label, or --export MODEL.onnx")

import argparse
import csv
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import Image

from checkpoints import checkpoint_path, load_network
from domaingen.data.arrays import pictures_in
from domaingen.data.domains import evenly
from domaingen.data.folders import ImageFile, fold, is_table, walk
from domaingen.data.images import (
    TOO_FEW_BITS,
    Facts,
    Picture,
    Preprocessing,
    decode_all,
    decode_in_chunks,
    use_too_few_bits,
)
from domaingen.data.layout import scan
from domaingen.data.table import listed_paths, read_images
from domaingen.errors import UserError, clear_errors, note
from domaingen.fast.int8 import has_int8
from domaingen.hardware import fastest_precision, inference_batch_size, pick_device, tune, upload
from domaingen.metrics import target_scores
from domaingen.networks.export import export_onnx
from domaingen.networks.network import HALVES, Network
from domaingen.options import Flags
from domaingen.storage import as_cell, atomic_write


class Prediction(NamedTuple):
    path: str  # for an image in memory, its place among the inputs: <image 0>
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
        self.device = pick_device(device)
        network = load_network(checkpoint)
        if network.precision not in (fastest_precision(self.device, is_large=True), has_int8(self.device) and "int8"):
            network.precision = "fp32"
        self.network = network.for_inference().place(self.device)
        self.classes = self.network.spec.classes

    def __call__(self, *inputs: Any) -> list[Prediction]:
        """For files, folders, PIL images, arrays, tensors, bytes, and lists of those.

        Arrays are RGB; OpenCV's are BGR, so give `image[..., ::-1]`. An unreadable image raises;
        `stream` reports it and goes on.
        """
        predictions = []
        for item in self.stream(list(each_picture(inputs))):
            if isinstance(item, Unreadable):
                raise UserError(f"cannot read {item.path}: {item.reason}")
            predictions.append(item)
        return predictions

    def stream(
        self, paths: Sequence[Picture], batch_size: int | None = None, domains: Sequence[str] | None = None
    ) -> Iterator[Prediction | Unreadable]:
        """One item for each path, in order, with memory that does not grow with their number.

        As in training, a domain whose images use too few of their bits is refused.
        Without `domains`, each folder counts as one.
        """
        network = self.network
        require_images(network)
        preprocessing = replace(network.preprocessing, fingerprints=False)
        is_unscaled = unscaled_domains(paths, domains, preprocessing)
        batch_size = batch_size or inference_batch_size(self.device, network.image_size)
        overlap = self.device.type != "cpu"  # there, a decoding thread would stall the network's own
        place = 0
        for chunk in decode_in_chunks(paths, preprocessing, batch_size, overlap):
            with torch.no_grad():
                features = network.features(upload(chunk.pixels, self.device))
                probabilities = network.probabilities(features).cpu().numpy()
            for row, (shares, vector) in enumerate(zip(probabilities, features.cpu().numpy(), strict=True)):
                name = str(paths[place]) if isinstance(paths[place], str | Path) else f"<image {place}>"
                if row in chunk.errors:
                    yield Unreadable(name, chunk.errors[row])
                elif chunk.facts[row].faint and is_unscaled(place):
                    yield Unreadable(name, f"it comes out {TOO_FEW_BITS.removesuffix('.')}")
                else:
                    yield Prediction(name, self.classes[shares.argmax()], float(shares.max()), shares, vector)
                place += 1


def unscaled_domains(
    paths: Sequence[Picture], domains: Sequence[str] | None, preprocessing: Preprocessing
) -> Callable[[int], bool]:
    """Tells, for a faint image's place in `paths`, whether its whole domain is so. It decodes a sample, once."""

    def domain_of(place: int) -> str:
        path = paths[place]
        if domains:
            return domains[place]
        return os.path.dirname(path) if isinstance(path, str | Path) else "in memory"

    @cache
    def members() -> dict[str, list[Picture]]:
        by_domain = defaultdict(list)
        for place, path in enumerate(paths):
            by_domain[domain_of(place)].append(path)
        return by_domain

    @cache
    def sampled_facts(domain: str) -> list[Facts]:
        pictures = members()[domain]
        return decode_all([pictures[i] for i in evenly(len(pictures), 100)], preprocessing).facts

    # The image itself counts too, in case the sample holds no other deep one.
    return lambda place: use_too_few_bits([*sampled_facts(domain_of(place)), Facts(deep=True, faint=True)])


def require_images(network: Network) -> None:
    if not network.is_image:
        raise UserError("this model was trained on precomputed features, so it cannot label image files")


def each_picture(given: Any) -> Iterator[Picture]:
    if isinstance(given, str | os.PathLike):
        yield from image_paths([os.fspath(given)])
    elif isinstance(given, Image.Image):
        yield given
    elif isinstance(given, bytes | bytearray | memoryview):
        yield bytes(given)
    elif hasattr(given, "read"):
        yield given.read()
    elif isinstance(given, torch.Tensor) or (isinstance(given, np.ndarray) and given.dtype.kind not in "UO"):
        yield from pictures_in(given)
    elif isinstance(given, Iterable):
        for item in given:
            yield from each_picture(item)
    else:
        raise UserError(f"a {type(given).__name__} is no image. Give a path, a PIL image, an array, a tensor or bytes.")


def image_paths(inputs: Sequence[str | Path], columns: Flags | None = None) -> list[str]:
    paths = []
    for given in map(str, inputs):
        if is_table(given):
            paths += listed_paths(Path(given), columns or {})
        elif os.path.isdir(given):
            found = walk(given, read_splits=False)
            if not found.images:
                raise UserError(f"{given} holds no images")
            found.note_others()
            paths += [image.path for image in found.images]
        else:
            paths.append(given)
    return paths


def _write_npy_header(file: BinaryIO, rows: int, width: int) -> None:
    """NumPy pads it so that the row count can be filled in afterwards."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})


def write_predictions(
    predictor: Predictor, paths: list[str], top_k: int, features: Path | None, batch_size: int | None
) -> None:
    labelled = 0
    width = predictor.network.feature_dim
    top_k = min(top_k, len(predictor.classes))
    table = csv.writer(sys.stdout, lineterminator="\n")
    with ExitStack() as stack:
        array = features and stack.enter_context(atomic_write(features))
        if array:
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


def write_scores(predictor: Predictor, images: list[ImageFile], batch_size: int | None) -> None:
    """A row for each domain, under the names that result.json has."""
    index = {fold(name): i for i, name in enumerate(predictor.classes)} | {
        n: i for i, n in enumerate(predictor.classes)
    }
    names = list(predictor.classes)
    spellings = sorted({image.folders[1] for image in images})
    unseen = [name for name in spellings if name not in index and fold(name) not in index]
    if unseen == spellings:
        raise UserError(f"the model knows none of the classes {', '.join(unseen[:9])}. It has: {', '.join(names)}")
    if unseen:
        note(f"warning: the model lacks the class(es) {', '.join(unseen)}; their images count as errors")
    index |= {name: len(names) + i for i, name in enumerate(unseen)}
    by_domain = defaultdict(list)
    items = predictor.stream([image.path for image in images], batch_size, [image.folders[0] for image in images])
    for image, item in zip(images, items, strict=True):
        if isinstance(item, Unreadable):
            raise UserError(f"cannot read {item.path}: {item.reason}. Replace or remove it.")
        domain, name = image.folders[:2]
        by_domain[domain].append((index[name if name in index else fold(name)], index[item.label], item.confidence))
    table = csv.writer(sys.stdout, lineterminator="\n")
    overall = ("test_acc", "test_balanced_acc", "test_ece")
    table.writerow(["domain", "n_test", *overall, *(f"recall_{name}" for name in names + unseen)])
    for domain, rows in by_domain.items():
        labels, predicted, confidence = map(np.array, zip(*rows, strict=True))
        scores = target_scores(labels, predicted, confidence, names + unseen)
        recall = map(scores["test_recall"].get, names + unseen)
        table.writerow([as_cell(domain), len(rows), *(scores[name] for name in overall), *recall])


def main(arguments: argparse.Namespace) -> None:
    for option, suffix in (("features", ".npy"), ("export", ".onnx")):
        path = getattr(arguments, option)
        if path and path.suffix != suffix:
            raise UserError(f"--{option} takes the name of a {suffix} file to write, not {path}")
    for path in arguments.inputs:
        if checkpoint_path(path).suffix == ".pt" and checkpoint_path(path).exists():
            raise UserError(f"{arguments.checkpoint} and {path} are both models. Give one checkpoint, then images.")
    if arguments.export:
        network = load_network(arguments.checkpoint)
        require_images(network)
        export_onnx(network, arguments.export)
        return
    predictor = Predictor(arguments.checkpoint, arguments.device)
    columns = vars(arguments)
    tune(predictor.device, predictor.network.precision in HALVES)
    if arguments.scores:
        listed = (read_images(path, columns) if is_table(path) else scan(path) for path in arguments.inputs)
        write_scores(predictor, [image for images in listed for image in images], arguments.batch_size)
    else:
        paths = image_paths(arguments.inputs, columns)
        write_predictions(predictor, paths, arguments.top_k, arguments.features, arguments.batch_size)


if __name__ == "__main__":
    with clear_errors():
        main(arguments)
