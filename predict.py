"""Labels images with a trained model. Writes CSV to standard output: path,label,confidence.

python predict.py runs/RUN/best.pt photo.jpg more_photos/
python predict.py runs/RUN/best.pt labelled_folder_or.csv --scores
python predict.py runs/RUN/best.pt --export model.onnx
"""

from pathlib import Path

from domaingen.cli import add_options, as_arguments, command_parser, program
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
    parser.add_argument(
        "--out", type=Path, default=Path("runs"), help="With --scores, keep the rows under this folder."
    )
    parser.add_argument("--batch-size", type=COUNT, help="Label this many at a time. The default suits the device.")
    for name in ("device", *COLUMNS):
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_intermixed_args()
    if bool(arguments.inputs) == bool(arguments.export):
        parser.error("give either images, folders or tables to label, or --export MODEL.onnx")

import argparse
import csv
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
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
from domaingen.metrics import percent_correct, target_scores
from domaingen.networks.export import export_onnx
from domaingen.networks.network import HALVES, Network
from domaingen.options import Flags
from domaingen.storage import as_cell, atomic_write, digest, slug, stamp, write_csv

MANY_UNFAMILIAR = 0.2  # a share of the inputs, beside 3% of the sources' own
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
SHOWN_ERRORS = 24


class Prediction(NamedTuple):
    path: str  # for an image in memory, its place among the inputs: <image 0>
    label: str
    confidence: float
    probabilities: np.ndarray  # in the order of `Predictor.classes`
    features: np.ndarray
    unfamiliar: bool | None = None  # whether it is unlike the sources; a model from before 0.4.0 cannot tell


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
        self.network = network.place(self.device).for_inference()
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
        self,
        paths: Sequence[Picture],
        batch_size: int | None = None,
        domains: Sequence[str] | None = None,
        with_texture: bool = False,
    ) -> Iterator[Prediction | Unreadable]:
        """One item for each path, in order, with memory that does not grow with their number.

        As in training, a domain whose images use too few of their bits is refused.
        Without `domains`, each folder counts as one. `with_texture` gives all of `Network.observe` as the features.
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
                observed = network.observe(upload(chunk.pixels, self.device))
                probabilities, unfamiliar = network.answer(observed)
            features = observed if with_texture else observed[:, : network.feature_dim]
            marks = [None] * len(features) if unfamiliar is None else unfamiliar.tolist()
            for row, (shares, vector) in enumerate(
                zip(probabilities.cpu().numpy(), features.cpu().numpy(), strict=True)
            ):
                name = str(paths[place]) if isinstance(paths[place], str | Path) else f"<image {place}>"
                if row in chunk.errors:
                    yield Unreadable(name, chunk.errors[row])
                elif chunk.facts[row].faint and is_unscaled(place):
                    yield Unreadable(name, f"it comes out {TOO_FEW_BITS.removesuffix('.')}")
                else:
                    yield Prediction(
                        name, self.classes[shares.argmax()], float(shares.max()), shares, vector, marks[row]
                    )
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


def write_predictions(predictor: Predictor, paths: list[str], arguments: argparse.Namespace) -> None:
    width = predictor.network.feature_dim
    top_k = min(arguments.top_k, len(predictor.classes))
    header = ["path", "label", "confidence"]
    for rank in range(2, top_k + 1):
        header += [f"label_{rank}", f"confidence_{rank}"]
    if predictor.network.summary:
        header.append("unfamiliar")
    table = csv.writer(sys.stdout, lineterminator="\n")
    labelled = 0
    unfamiliar = 0
    with atomic_write(arguments.features) if arguments.features else nullcontext() as array:
        if array:
            _write_npy_header(array, 0, width)
        table.writerow(header)
        for item in predictor.stream(paths, arguments.batch_size):
            if isinstance(item, Unreadable):
                note(f"cannot read {item.path}: {item.reason}")
                continue
            cells: list[object] = [item.path]
            for label in np.argsort(-item.probabilities, kind="stable")[:top_k]:
                cells += [predictor.classes[label], f"{item.probabilities[label]:.4f}"]
            if item.unfamiliar is not None:
                cells.append(int(item.unfamiliar))
            table.writerow(map(as_cell, cells))
            labelled += 1
            unfamiliar += bool(item.unfamiliar)
            if array:
                array.write(item.features.astype("<f4").tobytes())
        if array:
            _write_npy_header(array, labelled, width)
    sys.stdout.flush()
    note_unfamiliar(unfamiliar, labelled, arguments)
    if labelled < len(paths):
        raise UserError(f"{len(paths) - labelled} of {len(paths)} image(s) could not be read; the rest are labelled")


def note_unfamiliar(unfamiliar: int, total: int, arguments: argparse.Namespace) -> None:
    if unfamiliar < max(3, MANY_UNFAMILIAR * total):
        return
    first = arguments.inputs[0]
    images = first if first.is_dir() or is_table(first) else first.parent
    columns = {name: getattr(arguments, name) for name in COLUMNS if getattr(arguments, name) != getattr(Options, name)}
    command = [*program("adapt"), str(arguments.checkpoint), str(images), *as_arguments(columns), "--out", "site.pt"]
    if not arguments.scores:
        command.append("--unlabelled")
    note(
        f"note: {unfamiliar} of {total} images are unlike those that the model was trained on, so expect more errors. "
        f"If they show its classes at a new site, adapt it:\n  {shlex.join(command)}"
    )


def labelled_images(path: Path, columns: Flags) -> list[ImageFile]:
    return read_images(path, columns) if is_table(path) else scan(path)


def class_index(classes: Sequence[str], spellings: set[str]) -> dict[str, int]:
    """The label of each spelling. Those that the model lacks are numbered after its classes."""
    known = {fold(name): label for label, name in enumerate(classes)}
    known |= {name: label for label, name in enumerate(classes)}
    unknown = sorted(name for name in spellings if name not in known and fold(name) not in known)
    known |= {name: len(classes) + number for number, name in enumerate(unknown)}
    return {name: known[name if name in known else fold(name)] for name in spellings}


def write_scores(predictor: Predictor, images: list[ImageFile], arguments: argparse.Namespace) -> None:
    """Prints a row for each domain, under the names that result.json has, and below them the thresholds."""
    names = list(predictor.classes)
    index = class_index(names, {image.folders[1] for image in images})
    unseen = sorted(name for name, label in index.items() if label >= len(names))
    if len(unseen) == len(index):
        raise UserError(f"the model knows none of the classes {', '.join(unseen[:9])}. It has: {', '.join(names)}")
    if unseen:
        note(f"warning: the model lacks the class(es) {', '.join(unseen)}; their images count as errors")
    names += unseen

    rows = []
    by_domain = defaultdict(list)
    paths = [image.path for image in images]
    items = predictor.stream(paths, arguments.batch_size, [image.folders[0] for image in images])
    for image, item in zip(images, items, strict=True):
        if isinstance(item, Unreadable):
            raise UserError(f"cannot read {item.path}: {item.reason}. Replace or remove it.")
        domain, name = image.folders[:2]
        by_domain[domain].append((index[name], item.probabilities.argmax(), item.confidence))
        row = {"path": item.path, "domain": domain, "class": names[index[name]], "answer": item.label}
        row["confidence"] = f"{item.confidence:.4f}"
        if item.unfamiliar is not None:
            row["unfamiliar"] = str(int(item.unfamiliar))
        rows.append(row)

    overall = ("test_acc", "test_balanced_acc", "test_ece")
    lines: list[list[object]] = [["domain", "n_test", *overall, *(f"recall_{name}" for name in names)]]
    below: list[list[object]] = [[], ["domain", "min_confidence", "answered", "accuracy"]]
    for domain, answers in by_domain.items():
        labels, predicted, confidence = map(np.array, zip(*answers, strict=True))
        scores = target_scores(labels, predicted, confidence, names)
        lines.append([domain, len(labels), *(scores[name] for name in overall), *map(scores["test_recall"].get, names)])
        for threshold in THRESHOLDS:
            is_answered = confidence >= threshold
            accuracy = percent_correct(predicted[is_answered], labels[is_answered]) if is_answered.any() else None
            below.append([domain, threshold, round(100 * is_answered.mean(), 2), accuracy])
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_cell, line) for line in lines + below)
    sys.stdout.flush()
    keep_rows(rows, predictor, arguments)
    note_unfamiliar(sum(row.get("unfamiliar") == "1" for row in rows), len(rows), arguments)


def keep_rows(rows: list[dict[str, str]], predictor: Predictor, arguments: argparse.Namespace) -> None:
    """Writes the answer for each image, and a gallery of the most confident errors."""
    from domaingen.reports.plotting import error_gallery, save_figure  # slow to import

    model = checkpoint_path(arguments.checkpoint).resolve()
    inputs = [str(path.resolve()) for path in arguments.inputs]
    folder = (
        arguments.out / "scores" / f"{slug(Path(inputs[0]).stem)}-{digest([str(model), stamp(model), inputs])[:10]}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "predictions.csv", rows)
    errors = [row for row in rows if row["class"] != row["answer"]]
    errors = sorted(errors, key=lambda row: -float(row["confidence"]))[:SHOWN_ERRORS]
    (folder / "errors.png").unlink(missing_ok=True)
    if errors:
        shown = decode_all([row["path"] for row in errors], replace(predictor.network.preprocessing, size=128))
        gallery = {"The most confident errors": list(zip(shown.pixels, errors, strict=True))}
        save_figure(error_gallery(gallery), folder / "errors.png")
    note(f"each image's answer{', and a gallery of the errors,' if errors else ''} went to {folder}")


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
        images = [image for path in arguments.inputs for image in labelled_images(path, columns)]
        write_scores(predictor, images, arguments)
    else:
        write_predictions(predictor, image_paths(arguments.inputs, columns), arguments)


if __name__ == "__main__":
    with clear_errors():
        main(arguments)
