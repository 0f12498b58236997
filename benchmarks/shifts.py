"""Accuracy on real shifts: the default command beside plain logistic regression, unfamiliar images, and adaptation.

python -m benchmarks.shifts DATA/aerial3 DATA/leaves2 DATA/solar2 [--seeds 0 1 2] [--csv FILE]

Each set is a folder of {domain}/{class}/images. Figures are in percent, and accuracies are balanced.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from joblib import Memory
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torchvision import datasets, transforms

import train_baselines
from adapt import adapt
from datasets import open_dataset
from domaingen.cli import add_options, command_parser
from domaingen.data.batches import Pool
from domaingen.data.domains import Dataset
from domaingen.data.splits import Split
from domaingen.data.tasks import load_task
from domaingen.engine import infer
from domaingen.errors import clear_errors
from domaingen.features import FeatureCache
from domaingen.hardware import has_bf16, pick_device
from domaingen.metrics import balanced_accuracy
from domaingen.networks.backbones import find_backbone
from domaingen.networks.network import build_backbone
from domaingen.options import Options
from domaingen.reports.tables import as_text
from domaingen.runs import Run
from domaingen.storage import write_csv
from predict import Predictor

CONFIDENT = 0.9
LARGEST_SHARE = 0.7
LABELS_PER_CLASS = 5
DRAWS = 5


@torch.inference_mode()
def siglip_features(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """What twenty lines of PyTorch give: SigLIP 2's features of a folder of classes, and their classes."""
    device = pick_device("auto")
    tower, _ = build_backbone(find_backbone("siglip2"), (3, 224, 224), "pretrained")
    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    images = datasets.ImageFolder(
        folder, transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    )
    tower.to(device).eval()
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
        features = [tower(x.to(device)).float().cpu() for x, _ in torch.utils.data.DataLoader(images, 16)]
    return torch.cat(features).numpy(), np.array(images.classes)[images.targets]


def plain_ways(root: Path, target: str, sources: list[str], cache_dir: Path) -> dict[str, float]:
    """scikit-learn's logistic regression on all the sources' images, and the class names alone."""
    features_of = Memory(cache_dir / "plain", verbose=0).cache(siglip_features)
    x, y = (np.concatenate(column) for column in zip(*(features_of(root / name) for name in sources), strict=True))
    x_target, y_target = features_of(root / target)
    model = LogisticRegression(max_iter=1000, class_weight="balanced").fit(x, y)
    labels = np.searchsorted(model.classes_, y_target)
    embed = find_backbone("siglip2").text_embeddings
    assert embed
    names = embed(model.classes_.tolist(), "pretrained", cache_dir).numpy()
    return {
        "names_alone": balanced_accuracy((x_target @ names.T).argmax(1), labels),
        "scikit_learn": balanced_accuracy(model.predict_proba(x_target).argmax(1), labels),
    }


def features_of(predictor: Predictor, run: Run, dataset: Dataset, split: Split) -> Tensor:
    """They are what predict.py computes, but a frozen backbone's come from the cache."""
    if run.options.frozen:
        split = FeatureCache(predictor.network, run.options, dataset, predictor.device)(split)
    return infer(predictor.network, Pool([split], predictor.device), predictor.network.observe).to(predictor.device)


@torch.no_grad()
def familiarity(predictor: Predictor, run: Run, dataset: Dataset, others: list[Dataset]) -> dict[str, float]:
    def unfamiliar(owner: Dataset, splits: list[Split]) -> float:
        features = torch.cat([features_of(predictor, run, owner, split) for split in splits if len(split)])
        _, marks = predictor.network.answer(features)
        assert marks is not None
        return 100 * marks.float().mean().item()

    assert run.task.test
    figures = {"unfamiliar_val": unfamiliar(dataset, run.task.sources.val)}
    figures["unfamiliar_target"] = unfamiliar(dataset, [run.task.test])
    foreign = []
    for other in others:
        everything = load_task(other, replace(run.options, target="none")).sources
        foreign.append(unfamiliar(other, [split.sample(100) for split in everything.train]))
    if foreign:
        figures["unfamiliar_other_sets"] = min(foreign)
    probabilities, _ = predictor.network.answer(features_of(predictor, run, dataset, run.task.test))
    is_right = probabilities.argmax(1).cpu().numpy() == run.task.test.labels
    is_confident = probabilities.amax(1).cpu().numpy() >= CONFIDENT
    figures["confident"] = 100 * is_confident.mean()
    if is_confident.any():
        figures["confident_right"] = 100 * is_right[is_confident].mean()
    return figures


@torch.no_grad()
def adaptation(predictor: Predictor, features: Tensor, labels: np.ndarray) -> dict[str, float]:
    """Unlabelled images are scored with all the rest of the target; labelled ones are not scored."""
    predictor.network.backbone = torch.nn.Identity()  # it has done its work, and would be slow to copy
    features = features.cpu()
    everything = np.arange(len(labels))
    rng = np.random.default_rng(0)

    def after(rows: np.ndarray, are_labelled: bool = False) -> float:
        network = deepcopy(predictor.network).cpu()
        adapt(network, features[rows], labels[rows] if are_labelled else None)
        tested = (np.setdiff1d(everything, rows) if are_labelled else everything).tolist()
        return balanced_accuracy(network.classify(features[tested]).argmax(1).numpy(), labels[tested])

    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    skewed = []
    for rows in by_class:
        rest = rng.permutation(np.setdiff1d(everything, rows))[: round(len(rows) * (1 / LARGEST_SHARE - 1))]
        skewed.append(after(np.concatenate([rows, rest])))
    few = [np.concatenate([rng.permutation(rows)[:LABELS_PER_CLASS] for rows in by_class]) for _ in range(DRAWS)]
    return {
        "unlabelled": after(everything),
        "70_percent_one_class": mean(skewed),
        "all_one_class": mean(map(after, by_class)),
        "five_labels": mean(after(rows, are_labelled=True) for rows in few),
    }


def measure(roots: list[Path], seeds: list[int], **flags: Path | str) -> Iterator[dict[str, str]]:
    """A row for each target, and one for each set's mean over its targets."""
    listed = [open_dataset({"dataset": str(root)}) for root in roots]
    for root, dataset in zip(roots, listed, strict=True):
        by_target = {}
        for target in dataset.domains:
            by_seed = []
            for seed in seeds:
                run = train_baselines.train(method="deepall", dataset=root, target=target, seed=seed, **flags)
                assert run.task.test
                predictor = Predictor(run.folder)
                figures = {}
                if "backbone" not in flags:  # the plain ways are the default command's baselines
                    figures = plain_ways(root, target, run.result["sources"], run.options.cache_dir)
                figures["ours"] = run.result["test_balanced_acc"]
                figures |= familiarity(predictor, run, dataset, [other for other in listed if other is not dataset])
                features = features_of(predictor, run, dataset, run.task.test)
                by_seed.append(figures | adaptation(predictor, features, run.task.test.labels))
            by_target[target] = means(by_seed)
        by_target["(mean)"] = means(list(by_target.values()))
        for target, figures in by_target.items():
            yield {"set": dataset.name, "target": target} | {name: f"{value:.1f}" for name, value in figures.items()}


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--backbone", help="Train this network with the strong recipe, in place of auto's choice.")
    parser.add_argument("--csv", type=Path)
    for name in ("out", "cache_dir"):
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_args()
    flags = {"out": arguments.out, "cache_dir": arguments.cache_dir}
    if arguments.backbone:
        flags |= {"backbone": arguments.backbone, "recipe": "strong"}
    rows = list(measure(arguments.sets, arguments.seeds, **flags))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    print(as_text([[name, *(row.get(name, "") for row in rows)] for name in columns]))
    if arguments.csv:
        write_csv(arguments.csv, rows)


if __name__ == "__main__":
    with clear_errors():
        main()
