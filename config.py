"""The options of a run: their types, meanings and limits, and the command line made from them."""

import argparse
import math
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

ER_FAMILY = ("deepall", "basic_adv", "er")
DISENT = ("disent_final", "disent_latent", "disent_finetune")
MLP_FAMILY = ("mlp", "dann", *DISENT)
CLASSICAL = ("svm", "rf", "adaboost")
NEURAL = (*ER_FAMILY, *MLP_FAMILY)
METHODS = (*CLASSICAL, *NEURAL)
SCRIPTS = {
    "train_er": ("er",),
    "train_disent": DISENT,
    "train_baselines": ("deepall", "basic_adv", "mlp", "dann", *CLASSICAL),
}
BENCHMARKS = ("demo", "digits_dg", "rotated_mnist", "rotated_cifar10", "pacs", "vlcs", "vlcs_decaf")
FROM_SCRATCH = ("mlp", "cnn", "modern_cnn")
BUILT_IN = (*FROM_SCRATCH, "alexnet", "resnet18", "resnet50")  # any other backbone is timm's
NAMED_WEIGHTS = ("imagenet", "pretrained", "none")
NO_TARGET = "none"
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


def option(default: Any, help: str, methods: Sequence[str] = METHODS, *, hashed: bool = True, **argument: Any) -> Any:
    return field(
        default=default, metadata={"methods": methods, "hashed": hashed, "argument": {"help": help, **argument}}
    )


@dataclass(frozen=True)
class Options:
    """These defaults, then the preset (presets.py), then the flags.

    A run's hash leaves out what equals the default here, so a new option keeps the names of old runs.
    For the same reason a default here never changes: change the preset.
    """

    method: str
    dataset: str = option("", f"{', '.join(BENCHMARKS)}, a folder, or rotated:FOLDER", hashed=False, required=True)
    target: str = option("", f"the domain to test on; '{NO_TARGET}' trains on every domain", required=True)
    sources: tuple[str, ...] = option((), "the domains to train on (default: all but the target)", nargs="+")
    seed: int = option(0, "seeds the splits, the weights and the batches", type=SEED)
    val_fraction: float = option(0.2, "share held out for validation where the data has no split", type=FRACTION)
    image_size: int = option(32, "images are resized to this square", type=bounded(int, 4, 2049))
    skip_unreadable: bool = option(False, "leave out images that cannot be read", hashed=False, **SWITCH)
    data_dir: Path = option(Path("data"), "where the benchmarks are kept (default: data)", hashed=False, type=Path)
    out: Path = option(Path("runs"), "where runs are written (default: runs)", hashed=False, type=Path)
    cache_dir: Path = option(CACHE_DIR, "for decoded images (default: ~/.cache/domaingen)", hashed=False, type=Path)
    device: str = option("auto", "auto, cpu, mps, cuda or cuda:N", hashed=False)

    recipe: str = option("paper", "the papers' settings, or the most accurate", NEURAL, choices=("paper", "strong"))
    backbone: str = option("mlp", f"the feature extractor F: {', '.join(BUILT_IN)}, or a timm model's name", NEURAL)
    weights: str = option("none", "the backbone's start: pretrained (or imagenet), none, or a FILE", NEURAL)
    epochs: int | None = option(None, "length of training in epochs", NEURAL, type=COUNT)
    steps: int | None = option(None, "length of training in steps", NEURAL, type=COUNT)
    batch_size: int = option(32, "images per source (er, deepall, basic_adv) or in all (the rest)", NEURAL, type=COUNT)
    optimizer: str = option("adam", "Adam, or SGD with momentum 0.9", NEURAL, choices=("adam", "sgd"))
    lr: float = option(1e-3, "learning rate", NEURAL, type=WEIGHT)
    weight_decay: float = option(0.0, "L2 penalty", NEURAL, type=WEIGHT)
    decay_at: tuple[float, ...] = option(
        (), "fractions of the run at which the rate falls tenfold", NEURAL, type=FRACTION, nargs="*"
    )
    warmup: float = option(0.0, "fraction of the run with all losses x0.01", ER_FAMILY, type=FRACTION)
    augment: bool = option(False, "random resized crop, flip and colour jitter", NEURAL, **SWITCH)
    freeze_bn: bool = option(False, "keep BatchNorm's statistics as they start", NEURAL, **SWITCH)
    precision: str = option("auto", "auto is bf16 where the hardware has it", NEURAL, choices=("auto", "fp32", "bf16"))
    deterministic: bool = option(False, "repeat exactly on a GPU too, more slowly", NEURAL, hashed=False, **SWITCH)

    frozen: bool = option(False, "compute the backbone's features once, and train only above it", NEURAL, **SWITCH)
    feature_dropout: float = option(0.0, "share of frozen features that each step drops", NEURAL, type=FRACTION)
    head_steps: int = option(0, "steps with the backbone frozen, before the run's own", NEURAL, type=bounded(int, 0))
    backbone_lr_ratio: float = option(1.0, "the backbone's rate, relative to --lr", NEURAL, type=WEIGHT)
    average: float = option(0.0, "average the weights over this last fraction of the run", NEURAL, type=FRACTION)
    label_smoothing: float = option(0.0, "share of each label that is spread over all classes", NEURAL, type=FRACTION)
    shift_scale: float = option(0.0, "shift by up to this share of the side, and zoom", NEURAL, type=FRACTION)
    random_conv: float = option(0.0, "share of images that pass a random convolution", NEURAL, type=FRACTION)
    amplitude_mix: float = option(0.0, "share of images whose Fourier amplitudes are mixed", NEURAL, type=FRACTION)

    constraint: str = option("none", "added on the invariant features", DISENT, choices=("none", "adv", "er"))
    a1: float = option(0.0, "weight of the domain-adversarial loss", ("basic_adv", "er", *DISENT), type=WEIGHT)
    a2: float = option(0.0, "weight of the entropy regularization", ("er", *DISENT), type=WEIGHT)
    a3: float = option(0.0, "weight of the cross-domain classification loss", ("er", *DISENT), type=WEIGHT)
    aux_lr_ratio: float = option(0.1, "rate of the T_i and T'_i, relative to --lr", ("er", *DISENT), type=WEIGHT)
    class_weights: bool = option(True, "balance the classes in the T_i and T'_i losses", ("er", *DISENT), **SWITCH)
    schedule: str = option("joint", "the released code's step, or Algorithm 1", ("er",), choices=("joint", "alg1"))

    alpha: float = option(0.1, "weight of the domain loss", ("dann", *DISENT), type=WEIGHT)
    domain_dim: int = option(64, "width of the domain-specific features", DISENT, type=COUNT)
    encoder_lr: float = option(1e-5, "the encoder's rate in fine-tuning; 0 freezes it", DISENT[2:], type=WEIGHT)
    search: bool = option(False, "choose --domain-dim, then --alpha, on validation", DISENT, hashed=False, **SWITCH)
    grid: bool = option(False, "search the paper's grid on source validation", CLASSICAL, **SWITCH)

    def settings(self) -> dict[str, Any]:
        """The options that bear on this method's result, as plain values."""
        names = [name for name, about in ABOUT.items() if about["hashed"] and self.method in about["methods"]]
        return {name: list(value) if isinstance(value := getattr(self, name), tuple) else value for name in names}


ABOUT = {declared.name: declared.metadata for declared in fields(Options) if declared.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def script_of(method: str) -> str:
    return next(script for script, methods in SCRIPTS.items() if method in methods)


def add_options(parser: Any, names: Sequence[str], **overrides: Any) -> None:
    for name in names:
        parser.add_argument(flag(name), **{**ABOUT[name]["argument"], **overrides})


def parse_flags(script: str, description: str | None, argv: Sequence[str] | None = None) -> Flags:
    methods = SCRIPTS[script]
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Defaults follow the method, the dataset and the backbone: see docs/options.md.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    if script == "train_baselines":
        parser.add_argument("--method", required=True, choices=methods)
    if script == "train_disent":
        parser.add_argument("--variant", choices=("final", "latent", "finetune"), help="(default: latent)")
    add_options(parser, [name for name, about in ABOUT.items() if set(about["methods"]) & set(methods)])
    flags = vars(parser.parse_args(argv))
    if script == "train_disent":
        flags["method"] = f"disent_{flags.pop('variant', 'latent')}"
    return {"method": methods[0], **flags}


def command_line(flags: Flags) -> str:
    """The shell command that `parse_flags` would turn into these flags."""
    method = flags["method"]
    script = script_of(method)
    choice = {"train_baselines": ["--method", method], "train_disent": ["--variant", method.removeprefix("disent_")]}
    words = [*(["domaingen", script] if __package__ else ["python", f"{script}.py"]), *choice.get(script, [])]
    for name in filter(flags.__contains__, ABOUT):
        value = flags[name]
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)]
        else:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)
