import csv
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

import train_baselines as train_baselines  # defines the last of the methods
from datasets import BENCHMARKS, OWN, ROTATED, open_dataset
from domaingen.data.batches import Batch
from domaingen.data.splits import Split
from domaingen.method import METHODS, Method
from domaingen.networks.network import Problem
from domaingen.networks.saving import read_checkpoint
from domaingen.presets import on_preset, refuse_impossible

NEURAL_METHODS = [name for name, method in METHODS.items() if issubclass(method, Method)]
ON_ANY_BACKBONE = [name for name in NEURAL_METHODS if name != "mixstyle"]
ROOT = Path(__file__).parents[1]
DOMAINS, CLASSES, PER_CLASS = ("pen", "post", "print"), {"four": 4, "one": 1, "seven": 7}, 10

digits = cache(load_digits)


def write_folder(root, domains=DOMAINS, splits=("",)):
    """Dark grey digits on white, as root/domain/[split]/class/000.png. No picture occurs twice."""
    for name, digit in CLASSES.items():
        pictures = iter(digits().images[digits().target == digit])
        for d, domain in enumerate(domains):
            for split in splits:
                (root / domain / split / name).mkdir(parents=True)
                for n in range(PER_CLASS):
                    image = Image.fromarray((255 - next(pictures) * (15 - 2 * d)).astype(np.uint8))
                    image.resize((32, 32)).save(root / domain / split / name / f"{n:03d}.png")
    return root


def pictures(root):
    return sorted(root.rglob("*.png"))


def command(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def run_script(script, *arguments, **options):
    return subprocess.run(command(script, *arguments), capture_output=True, text=True, timeout=280, **options)


def copy_checkout(folder):
    shutil.copytree(ROOT / "domaingen", folder / "domaingen", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))):
        shutil.copy(path, folder)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def same_weights(a, b, name="best.pt"):
    first, second = (read_checkpoint(getattr(run, "folder", run) / name)["weights"] for run in (a, b))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def resolved(method, dataset, side, **flags):
    benchmark = ROTATED if dataset.startswith("rotated:") else BENCHMARKS.get(dataset, OWN)
    flags = {"method": method, "dataset": dataset, "target": "t", **flags}
    options = on_preset(
        {name: flags[name] for name in flags if name in ("method", *METHODS[method].option_names())}, benchmark, side
    )
    refuse_impossible(options, benchmark)
    return options


def options_for(method, dataset="folder", side=32, **flags):
    paper = {"recipe": "paper"} if method in NEURAL_METHODS else {}
    return resolved(method, dataset, side, **paper | flags)


def build_method(options, problem):
    return METHODS[options.method](replace(options, weights="none"), problem)


def splits(sizes=(5, 9, 7)):
    rng = np.random.default_rng(0)
    pixels = [rng.integers(256, size=(2 * size, 3, 32, 32), dtype=np.uint8) for size in sizes]
    return [Split(str(i), p, np.arange(0, len(p), 2), rng.integers(2, size=len(p) // 2)) for i, p in enumerate(pixels)]


def float64_method(method, domain_sizes=(30, 50, 20), **flags):
    """A method on 12 features and 4 classes whose update is plain gradient descent."""
    torch.manual_seed(0)
    plain = {"backbone": "mlp", "optimizer": "sgd", "lr": 1.0, "weight_decay": 0.0, "precision": "fp32"}
    built = build_method(options_for(method, **plain | flags), Problem(tuple("abcd"), (12,), domain_sizes)).double()
    built.prepare(torch.device("cpu"))
    for optimizer in built.optimizers.values():
        optimizer.param_groups = [group | {"momentum": 0} for group in optimizer.param_groups]
    return built


class RandomSources:
    """Stands in for `Sources`, and remembers what it has handed out."""

    def __init__(self, batch_size=9, domains=3):
        self.batch_size, self.domains, self.drawn = batch_size, domains, []
        self.generator = torch.Generator().manual_seed(1)

    def _batch(self, d):
        x = torch.randn(len(d), 12, dtype=torch.float64, generator=self.generator)
        self.drawn.append(Batch(x, torch.randint(4, (len(d),), generator=self.generator), d))
        return self.drawn[-1]

    def from_each(self, domains):
        return self._batch(torch.tensor(list(domains)).repeat_interleave(self.batch_size))

    def pooled(self):
        return self._batch(torch.randint(self.domains, (3 * self.batch_size,), generator=self.generator))


def negative_log_likelihood(logits, labels):
    return -(logits.exp() / logits.exp().sum(1, keepdim=True))[range(len(labels)), labels].log()


def descend(*moves):
    """Each move is (parameters, step size, loss). All gradients are taken before any parameter changes."""
    steps = [
        (parameter, rate * gradient)
        for parameters, rate, loss in moves
        if parameters and rate
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters, retain_graph=True), strict=True
        )
    ]
    with torch.no_grad():
        for parameter, step in steps:
            parameter -= step


def assert_same_parameters(actual, expected):
    torch.testing.assert_close(dict(actual.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=1e-8)


def write_made(root, classes, draw, per_class=12, domains=DOMAINS):
    """`draw(label, rng)` gives each picture's pixels."""
    rng = np.random.default_rng(0)
    for domain in domains:
        for label, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True)
            for n in range(per_class if isinstance(per_class, int) else per_class[label]):
                Image.fromarray(draw(label, rng).clip(0, 255).astype(np.uint8)).save(
                    root / domain / name / f"{n:03d}.png"
                )
    return root


def noise(label, rng):
    return rng.integers(256, size=(16, 16, 3))


def write_table(root, name="labels.csv", header=("path", "label", "domain"), extra=lambda path: (), **dialect):
    with open(root / name, "w", newline="", encoding="utf-8") as file:
        rows = ([p.relative_to(root), p.parent.name, p.relative_to(root).parts[0], *extra(p)] for p in pictures(root))
        csv.writer(file, **dialect).writerows([header, *rows])
    return root / name


def paths_in(run, part):
    """The files of a run's train, val or test split."""
    splits = [run.task.test] if part == "test" else getattr(run.task.sources, part)
    domains = open_dataset({"dataset": run.options.dataset}).domains
    return [Path(domains[split.domain].paths[row]) for split in splits for row in split.rows]
