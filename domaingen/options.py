"""The settings of a run. `Flags` are those that a user gave, and `Options` has a value for every one."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from domaingen.errors import UserError

DOMAINBED = "domainbed"
RECIPES = ("paper", "strong", "auto", DOMAINBED)
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
NAMED_WEIGHTS = ("imagenet", "pretrained", "none")
NO_TARGET = "none"
MAX_IMAGE_SIZE = 2048
FOLDS = 5
COLUMNS = ("path_column", "label_column", "domain_column", "group_column", "split_column")
LISTING = (*COLUMNS, "groups_per_domain")  # the options that say how a dataset is listed
CHECK_OPTIONS = ("data_dir", "cache_dir", "out", "seed", "val_fraction", *LISTING)  # those of `datasets.py check`
CACHE_DIR = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domaingen"

Flags = dict[str, Any]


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


COUNT = bounded(int, 1)
WEIGHT = bounded(float, 0)
FRACTION = bounded(float, 0, 1)
SEED = bounded(int, 0, 2**32)
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

# An option's scope says which methods have it: all of them, the neural ones, or those that name it in `uses`.
# In the last case the scope is the scripts that offer it.
ANY = ("any",)
NEURAL = ("neural",)
ER = "train_er"
DISENT = "train_disent"
BASELINES = "train_baselines"


def option(default: Any, help: str, scope: tuple[str, ...] = ANY, *, hashed: bool = True, **argument: Any) -> Any:
    """A field of `Options` and its flag. An option is `hashed` if it can change a result."""
    if isinstance(default, bool):
        argument |= SWITCH
    return field(default=default, metadata={"scope": scope, "hashed": hashed, "argument": {"help": help, **argument}})


# fmt: off
@dataclass(frozen=True)
class Options:
    """A preset overrides these defaults, and the flags override the preset.

    A run's name leaves out what equals the default here, so that a new option keeps the names of old runs.
    For the same reason a default here never changes: change the preset.
    """

    method: str = ""
    own: Flags = field(default_factory=dict)  # the values of the method's own `Setting`s

    # The data
    dataset: str = option(
        "", "Use this benchmark (see datasets.py), folder, table, or rotated:FOLDER.", hashed=False, required=True)
    target: str = option("", f"Test on this domain. With '{NO_TARGET}', train on every domain.", required=True)
    sources: tuple[str, ...] = option((), "Train on these domains. The default is all but the target.", nargs="+")
    seed: int = option(0, "Seed the splits, the weights and the batches.", type=SEED)
    val_fraction: float = option(0.2, "Validate on this share, where the data has no validation set.", type=FRACTION)
    image_size: int = option(32, "Resize images to a square of this side.", type=bounded(int, 4, MAX_IMAGE_SIZE + 1))
    skip_unreadable: bool = option(False, "Leave out images that cannot be read.", hashed=False)
    interpolation: str = option("bilinear", "Resize images with this filter.", choices=("bilinear", "bicubic"))
    pad: bool = option(False, "Keep each image's shape, and fill the square with black bars.")
    max_images: int | None = option(None, "Use a sample of about this many images of each domain.", type=COUNT)
    balance: bool = option(False, "Count all classes equally. This is the default on your own images.")
    path_column: str = option("path", "Read a table's image paths or names from this column.", hashed=False)
    label_column: str = option("label", "Read a table's classes from this column.", hashed=False)
    domain_column: str = option("domain", "Read a table's domains from this column, or from none.", hashed=False)
    group_column: str = option(
        "group", "Read patient or video ids from this column, or from none. Each stays in one split.", hashed=False)
    split_column: str = option("split", "Read train, val or test from this column, or from none.", hashed=False)
    groups_per_domain: bool = option(False, "Take one id in two domains for two groups.", hashed=False)

    # Where and how it runs
    rerun: bool = option(False, "Train again, trials included, even if the run is done.", hashed=False)
    reuse: bool = option(False, "Accept finished and half-finished runs although the code has changed.", hashed=False)
    data_dir: Path = option(Path("data"), "Keep the benchmarks here. The default is data.", hashed=False, type=Path)
    out: Path = option(Path("runs"), "Write runs here. The default is runs.", hashed=False, type=Path)
    cache_dir: Path = option(
        CACHE_DIR, "Keep decoded images here. The default is ~/.cache/domaingen.", hashed=False, type=Path)
    jobs: int | None = option(
        None, "Train this many runs at a time. The default suits the cores or GPUs.", hashed=False, type=COUNT)
    device: str = option("auto", "Run on auto, cpu, mps, cuda or cuda:N.", hashed=False)

    # The network and its training
    recipe: str = option(
        "paper", "Take the papers' settings, a modern recipe, what the sources choose, or DomainBed's protocol.",
        NEURAL, choices=RECIPES)
    backbone: str = option("mlp", "Extract features with this network of models.py or of timm.", NEURAL)
    weights: str = option("none", "Start the backbone from pretrained (or imagenet), none, or a FILE.", NEURAL)
    epochs: int | None = option(None, "Train for this many epochs.", NEURAL, type=COUNT)
    steps: int | None = option(None, "Train for this many steps.", NEURAL, type=COUNT)
    batch_size: int = option(
        32, "Draw this many images from each source; for DisEnt, mlp and dann, in all.", NEURAL, type=COUNT)
    optimizer: str = option("adam", "Use Adam, or SGD with momentum 0.9.", NEURAL, choices=("adam", "sgd"))
    lr: float = option(1e-3, "Set the learning rate.", NEURAL, type=WEIGHT)
    weight_decay: float = option(0.0, "Set the L2 penalty.", NEURAL, type=WEIGHT)
    decay_at: tuple[float, ...] = option(
        (), "Divide the learning rate by 10 at these fractions of the run.", NEURAL, type=FRACTION, nargs="*")
    warmup: float = option(
        0.0, "Multiply all losses by 0.01 for this fraction of the run.", (ER, BASELINES), type=FRACTION)
    augment: bool = option(False, "Crop, flip and jitter the colours of each image at random.", NEURAL)
    crop_area: float = option(0.8, "Crop at least this share of the area in --augment.", NEURAL, type=FRACTION)
    jitter: float = option(0.4, "Change the colours by up to this much in --augment.", NEURAL, type=FRACTION)
    greyscale: float = option(0.0, "Turn this share of images grey in --augment.", NEURAL, type=FRACTION)
    freeze_bn: bool = option(False, "Keep BatchNorm's statistics as they start.", NEURAL)
    precision: str = option(
        "auto", "Compute features in this precision. int8 is for --frozen on a CPU.", NEURAL, choices=PRECISIONS)
    deterministic: bool = option(False, "Repeat exactly on a GPU too, more slowly.", NEURAL, hashed=False)

    # DomainBed's protocol
    resplit: bool = option(
        False, "Ignore a benchmark's lists, and hold --val-fraction out of every domain, the target too.", NEURAL)
    val_every: int | None = option(None, "Validate every this many steps, and not every epoch.", NEURAL, type=COUNT)
    val_by_source: bool = option(False, "Take the mean of the sources' validation accuracies, unweighted.", NEURAL)

    # The strong recipe
    frozen: bool = option(False, "Compute the backbone's features once, and train only the layers above it.", NEURAL)
    feature_dropout: float = option(0.0, "Drop this share of the backbone's output in training.", NEURAL, type=FRACTION)
    anchored: bool = option(False, "Start the head from the text embeddings of the class names.", (ER, BASELINES))
    fit_head: bool = option(False, "First fit the head on the frozen features, by logistic regression.", NEURAL)
    vary_camera: bool = option(False, "Train as if other cameras had taken the images too.", NEURAL)
    head_steps: int = option(0, "First train the head alone, for this many steps.", NEURAL, type=bounded(int, 0))
    backbone_lr_ratio: float = option(1.0, "Train the backbone at this multiple of --lr.", NEURAL, type=WEIGHT)
    average: float = option(0.0, "Average the weights over this last fraction of the run.", NEURAL, type=FRACTION)
    label_smoothing: float = option(0.0, "Spread this share of each label over all classes.", NEURAL, type=FRACTION)
    shift_scale: float = option(0.0, "Shift images by up to this share of the side, and zoom.", NEURAL, type=FRACTION)
    random_conv: float = option(0.0, "Pass this share of images through a random convolution.", NEURAL, type=FRACTION)
    amplitude_mix: float = option(0.0, "Mix the Fourier amplitudes of this share of images.", NEURAL, type=FRACTION)

    # Entropy Regularization
    constraint: str = option(
        "none", "Add ER's adversary, or all its terms, on the invariant features.", (DISENT,),
        choices=("none", "adv", "er"))
    a1: float = option(0.0, "Weight the domain-adversarial loss.", (ER, DISENT, BASELINES), type=WEIGHT)
    a2: float = option(0.0, "Weight the entropy regularization.", (ER, DISENT), type=WEIGHT)
    a3: float = option(0.0, "Weight the cross-domain classification loss.", (ER, DISENT), type=WEIGHT)
    aux_lr_ratio: float = option(0.1, "Train the T_i and T'_i at this multiple of --lr.", (ER, DISENT), type=WEIGHT)
    class_weights: bool = option(True, "Balance the classes in the losses of the T_i and T'_i.", (ER, DISENT))
    schedule: str = option("joint", "Take the released code's step, or Algorithm 1.", (ER,), choices=("joint", "alg1"))

    # DisEnt
    alpha: float = option(0.1, "Weight the domain loss.", (DISENT, BASELINES), type=WEIGHT)
    domain_dim: int = option(64, "Set the width of the domain-specific features.", (DISENT,), type=COUNT)
    encoder_lr: float = option(1e-5, "Fine-tune the encoder at this rate; 0 freezes it.", (DISENT,), type=WEIGHT)
    finetune_decay_at: tuple[float, ...] = option(
        (0.25, 0.5, 0.75), "Set --decay-at for the fine-tuning phase alone.", (DISENT,), type=FRACTION, nargs="*")

    # Searches, and the other baselines
    search: bool = option(False, "Choose the method's settings from the sources alone.", NEURAL, hashed=False)
    trials: int | None = option(
        None, "Try this many settings in --search. The default is 12, or DomainBed's 20.", NEURAL, hashed=False,
        type=COUNT)
    fold: int = option(
        0, "Validate on this one of five folds of the sources, also as another camera would take it.", NEURAL,
        type=bounded(int, 0, FOLDS + 1))
    grid: bool = option(False, "Search the paper's grid on source validation.", (BASELINES,))
    strength: float = option(0.0, "Weight the method's own term; see docs/methods.md.", (BASELINES,), type=WEIGHT)
    anneal_steps: int = option(
        500, "Weight IRM's or V-REx's penalty by 1 for this many steps.", (BASELINES,), type=bounded(int, 0))
# fmt: on


ABOUT = {declared.name: declared.metadata for declared in fields(Options) if declared.metadata}


class Range(NamedTuple):
    """What --search draws from, evenly on a logarithmic scale. If `relative`, the ends multiply the preset's value."""

    low: float
    high: float
    relative: bool = False


Space = dict[str, Range | list[float]]  # for each setting of a search: its range, or the values to choose from


class Setting[Value: (bool, int, float, str)]:
    """A method's own setting. `margin = Setting(0.1, "...")` in its class gives it `self.margin`, and --margin."""

    def __init__(self, default: Value, help: str, search: Range | None = None) -> None:
        self.default: Value = default
        self.search = search
        self.argument: Flags = {"help": help} | (SWITCH if isinstance(default, bool) else {"type": type(default)})

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        OWN_SETTINGS[name] = self

    def __get__(self, method: Any, owner: type) -> Value:
        return self.default if method is None else method.options.own[self.name]


OWN_SETTINGS: dict[str, Setting[Any]] = {}  # of all the methods that have been imported


def refuse_taken_names(names: list[str]) -> None:
    for name in names:
        if name in ABOUT:
            OWN_SETTINGS.pop(name, None)
            raise UserError(f"{flag(name)} is an option already. Name it in `uses`, or give the Setting another name.")


def with_flags(options: Options, flags: Flags) -> Options:
    own = {name: value for name, value in flags.items() if name in options.own}
    others = {name: value for name, value in flags.items() if name not in own}
    others = {name: tuple(value) if isinstance(value, list) else value for name, value in others.items()}
    return replace(options, own=options.own | own, **others)


def value_of(options: Options, name: str) -> Any:
    return options.own[name] if name in options.own else getattr(options, name)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
