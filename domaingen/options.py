"""The options of a run: their types, meanings and limits."""

import argparse
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

RECIPES = ("paper", "strong", "auto")
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
NAMED_WEIGHTS = ("imagenet", "pretrained", "none")
NO_TARGET, MAX_IMAGE_SIZE = "none", 2048
COLUMNS = ("path_column", "label_column", "domain_column", "group_column", "split_column")
LISTING = (*COLUMNS, "groups_per_domain")  # the options that say how a dataset is listed
CHECK_OPTIONS = ("data_dir", "cache_dir", "out", "seed", "val_fraction", *LISTING)  # those of `datasets.py check`
CACHE_DIR = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domaingen"

Flags = dict[str, Any]  # only what the user gave, by option name


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for low <= value < high."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value < high:
            below = f" and below {high}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{below}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own message
    return parse


COUNT, WEIGHT, FRACTION = bounded(int, 1), bounded(float, 0), bounded(float, 0, 1)
SEED = bounded(int, 0, 2**32)
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}


# An option is for every method, for the neural ones, or for those that name it in `uses` (shown by these scripts).
ANY, NEURAL = ("any",), ("neural",)
ER, DISENT, BASELINES = "train_er", "train_disent", "train_baselines"


def option(default: Any, help: str, scope: tuple[str, ...] = ANY, *, hashed: bool = True, **argument: Any) -> Any:
    return field(default=default, metadata={"scope": scope, "hashed": hashed, "argument": {"help": help, **argument}})


@dataclass(frozen=True)
class Options:
    """These defaults, then the preset, then the flags.

    A run's hash leaves out what equals the default here, so a new option keeps the names of old runs.
    For the same reason a default here never changes: change the preset.
    """

    method: str = ""
    dataset: str = option(
        "", "a benchmark (see datasets.py), a folder, a .csv table, or rotated:FOLDER", hashed=False, required=True
    )
    target: str = option("", f"the domain to test on; '{NO_TARGET}' trains on every domain", required=True)
    sources: tuple[str, ...] = option((), "the domains to train on (default: all but the target)", nargs="+")
    seed: int = option(0, "seeds the splits, the weights and the batches", type=SEED)
    val_fraction: float = option(0.2, "share held out for validation where the data has no split", type=FRACTION)
    image_size: int = option(32, "images are resized to this square", type=bounded(int, 4, MAX_IMAGE_SIZE + 1))
    skip_unreadable: bool = option(False, "leave out images that cannot be read", hashed=False, **SWITCH)
    interpolation: str = option("bilinear", "how images are resized", choices=("bilinear", "bicubic"))
    pad: bool = option(False, "keep each image's shape, with black bars to fill the square", **SWITCH)
    max_images: int | None = option(None, "use a sample of about this many images of each domain", type=COUNT)
    balance: bool = option(False, "count all classes equally (default: on your own images)", **SWITCH)
    path_column: str = option("path", "a table's column of image paths or names (default: path)", hashed=False)
    label_column: str = option("label", "a table's column of classes (default: label)", hashed=False)
    domain_column: str = option("domain", "a table's column of domains, or none (default: domain)", hashed=False)
    group_column: str = option(
        "group", "a table's column of patient or video ids, or none; each stays in one split (default: group)",
        hashed=False,
    )  # fmt: skip
    split_column: str = option(
        "split", "a table's column of train, val or test, or none (default: split)", hashed=False
    )
    groups_per_domain: bool = option(False, "the names of groups start again in each domain", hashed=False, **SWITCH)
    rerun: bool = option(False, "train again, as a run of its own, even if it is done", hashed=False, **SWITCH)
    data_dir: Path = option(Path("data"), "where the benchmarks are kept (default: data)", hashed=False, type=Path)
    out: Path = option(Path("runs"), "where runs are written (default: runs)", hashed=False, type=Path)
    cache_dir: Path = option(CACHE_DIR, "for decoded images (default: ~/.cache/domaingen)", hashed=False, type=Path)
    jobs: int | None = option(None, "runs at a time (default: by the cores or GPUs)", hashed=False, type=COUNT)
    device: str = option("auto", "auto, cpu, mps, cuda or cuda:N", hashed=False)

    recipe: str = option(
        "paper", "the papers' settings, a modern recipe, or what the sources choose", NEURAL, choices=RECIPES
    )
    backbone: str = option("mlp", "the feature extractor F: a name in models.py, or a timm model's", NEURAL)
    weights: str = option("none", "the backbone's start: pretrained (or imagenet), none, or a FILE", NEURAL)
    epochs: int | None = option(None, "length of training in epochs", NEURAL, type=COUNT)
    steps: int | None = option(None, "length of training in steps", NEURAL, type=COUNT)
    batch_size: int = option(32, "images per source (or in all, for DisEnt, mlp and dann)", NEURAL, type=COUNT)
    optimizer: str = option("adam", "Adam, or SGD with momentum 0.9", NEURAL, choices=("adam", "sgd"))
    lr: float = option(1e-3, "learning rate", NEURAL, type=WEIGHT)
    weight_decay: float = option(0.0, "L2 penalty", NEURAL, type=WEIGHT)
    decay_at: tuple[float, ...] = option(
        (), "fractions of the run at which the rate falls tenfold", NEURAL, type=FRACTION, nargs="*"
    )
    warmup: float = option(0.0, "fraction of the run with all losses x0.01", (ER, BASELINES), type=FRACTION)
    augment: bool = option(False, "random resized crop, flip and colour jitter", NEURAL, **SWITCH)
    freeze_bn: bool = option(False, "keep BatchNorm's statistics as they start", NEURAL, **SWITCH)
    precision: str = option(
        "auto", "auto suits the hardware; int8 is for --frozen on a CPU", NEURAL, choices=PRECISIONS
    )
    deterministic: bool = option(False, "repeat exactly on a GPU too, more slowly", NEURAL, hashed=False, **SWITCH)

    frozen: bool = option(False, "compute the backbone's features once, and train only above it", NEURAL, **SWITCH)
    feature_dropout: float = option(0.0, "share of frozen features that each step drops", NEURAL, type=FRACTION)
    anchored: bool = option(False, "start the head from the class names, with siglip2", (ER, BASELINES), **SWITCH)
    head_steps: int = option(0, "steps with the backbone frozen, before the run's own", NEURAL, type=bounded(int, 0))
    backbone_lr_ratio: float = option(1.0, "the backbone's rate, relative to --lr", NEURAL, type=WEIGHT)
    average: float = option(0.0, "average the weights over this last fraction of the run", NEURAL, type=FRACTION)
    label_smoothing: float = option(0.0, "share of each label that is spread over all classes", NEURAL, type=FRACTION)
    shift_scale: float = option(0.0, "shift by up to this share of the side, and zoom", NEURAL, type=FRACTION)
    random_conv: float = option(0.0, "share of images that pass a random convolution", NEURAL, type=FRACTION)
    amplitude_mix: float = option(0.0, "share of images whose Fourier amplitudes are mixed", NEURAL, type=FRACTION)

    constraint: str = option("none", "added on the invariant features", (DISENT,), choices=("none", "adv", "er"))
    a1: float = option(0.0, "weight of the domain-adversarial loss", (ER, DISENT, BASELINES), type=WEIGHT)
    a2: float = option(0.0, "weight of the entropy regularization", (ER, DISENT), type=WEIGHT)
    a3: float = option(0.0, "weight of the cross-domain classification loss", (ER, DISENT), type=WEIGHT)
    aux_lr_ratio: float = option(0.1, "rate of the T_i and T'_i, relative to --lr", (ER, DISENT), type=WEIGHT)
    class_weights: bool = option(True, "balance the classes in the T_i and T'_i losses", (ER, DISENT), **SWITCH)
    schedule: str = option("joint", "the released code's step, or Algorithm 1", (ER,), choices=("joint", "alg1"))

    alpha: float = option(0.1, "weight of the domain loss", (DISENT, BASELINES), type=WEIGHT)
    domain_dim: int = option(64, "width of the domain-specific features", (DISENT,), type=COUNT)
    encoder_lr: float = option(1e-5, "the encoder's rate in fine-tuning; 0 freezes it", (DISENT,), type=WEIGHT)
    finetune_decay_at: tuple[float, ...] = option(
        (0.25, 0.5, 0.75), "--decay-at for fine-tuning alone (default: --decay-at if given, else each quarter)",
        (DISENT,), type=FRACTION, nargs="*",
    )  # fmt: skip
    search: bool = option(False, "choose the method's settings from the sources alone", NEURAL, hashed=False, **SWITCH)
    trials: int | None = option(None, "settings for --search to try (default: 12)", NEURAL, hashed=False, type=COUNT)
    grid: bool = option(False, "search the paper's grid on source validation", (BASELINES,), **SWITCH)

    strength: float = option(0.0, "of the method's own term; see docs/methods.md", (BASELINES,), type=WEIGHT)

    def settings(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these options that bear on a result, as plain values."""
        values = {name: getattr(self, name) for name in names if ABOUT[name]["hashed"]}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


ABOUT = {declared.name: declared.metadata for declared in fields(Options) if declared.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
