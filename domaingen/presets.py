"""How the flags, a method's presets and the strong recipe become the options of a run."""

from collections.abc import Callable
from dataclasses import replace

import torch

from domaingen.algorithm import Algorithm, Presets
from domaingen.data.domains import Benchmark, Dataset
from domaingen.data.splits import given_parts
from domaingen.errors import UserError, note
from domaingen.networks.network import Backbone
from domaingen.networks.timm_models import DINOV2_SMALL
from domaingen.options import Flags, Options, flag

SMALL_SIDE = 64  # images up to this size get a small network, trained from scratch
IMAGE_TEXT = "siglip2"
AUGMENTATIONS = ("augment", "shift_scale", "random_conv", "amplitude_mix")

# The strong recipe, for every neural method; docs/options.md says how it was chosen.
STRONG = Options(lr=1e-3, batch_size=16, average=0.5, label_smoothing=0.1, a1=0.1, a2=0.005, a3=0.01, augment=True)
ON_FEATURES = replace(STRONG, weights="pretrained", steps=1000, augment=False, feature_dropout=0.5)
ANCHORED = replace(ON_FEATURES, lr=5e-5, steps=500)
FROM_SCRATCH = replace(STRONG, lr=2e-3, steps=2500, shift_scale=0.07, random_conv=0.6, amplitude_mix=0.25)
FINE_TUNED = replace(STRONG, weights="pretrained", epochs=10, head_steps=500, freeze_bn=True, random_conv=0.3)
STRONG_PRESETS: Presets = (
    ({"frozen", "anchored"}, ANCHORED),
    ({"frozen"}, ON_FEATURES),
    ({"features"}, ON_FEATURES),
    ({"untrained", "quick"}, replace(FROM_SCRATCH, steps=300)),
    ({"untrained"}, FROM_SCRATCH),
    (set(), FINE_TUNED),
)

FindBackbone = Callable[[str], Backbone]


def recipe_of(method: type[Algorithm], flags: Flags, benchmark: Benchmark) -> str:
    recipe = flags.get("recipe", method.recipe_for_own_images if benchmark.is_own else "paper")
    return "strong" if flags.get("frozen") and recipe == "paper" else recipe  # no paper has a frozen backbone


def backbone_of(method: type[Algorithm], flags: Flags, benchmark: Benchmark, side: int) -> str:
    if "backbone" in flags:
        return flags["backbone"]
    if recipe_of(method, flags, benchmark) == "paper" or "features" in benchmark.traits:
        return method.papers_backbone(benchmark, side <= SMALL_SIDE)
    wants_pretrained = flags.get("frozen") or flags.get("anchored")
    if side <= SMALL_SIDE and "photos" not in benchmark.traits and not wants_pretrained:
        return "modern_cnn"
    if flags.get("anchored"):
        return IMAGE_TEXT
    # Other weights than its own cannot be DINOv2's, unless the user says so.
    return DINOV2_SMALL if flags.get("weights", "pretrained") == "pretrained" else "resnet18"


def image_size_of(backbone: Backbone, benchmark: Benchmark, side: int) -> int:
    if "own_size" in benchmark.traits and not backbone.load:
        return side
    is_small = side <= SMALL_SIDE and "photos" not in benchmark.traits
    return backbone.size_for_small_images if is_small else backbone.image_size


def traits_of(backbone: Backbone, benchmark: Benchmark, flags: Flags) -> set[str]:
    """What a table of presets can ask for."""
    applies = {
        "small": not backbone.load,
        "untrained": flags.get("weights", backbone.weights) == "none",
        "frozen": flags.get("frozen"),
        "anchored": flags.get("anchored"),
    }
    names = {backbone.name} if benchmark.is_own else {backbone.name, benchmark.name}
    return names | {*benchmark.traits} | {trait for trait in applies if applies[trait]}


def resolve(
    method: type[Algorithm], flags: Flags, benchmark: Benchmark, side: int, find_backbone: FindBackbone
) -> Options:
    """The preset, then `flags`. `side` is the typical size of a source image, in pixels."""
    used = ["method", *method.option_names()]
    if idle := [name for name in flags if name not in used]:
        note(f"note: {method.name} does not use {', '.join(map(flag, idle))}")
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items() if name in used}
    recipe, backbone = recipe_of(method, flags, benchmark), find_backbone(backbone_of(method, flags, benchmark, side))
    if flags.get("weights") == "pretrained" and backbone.load:
        flags["weights"] = backbone.weights
    traits = traits_of(backbone, benchmark, flags)
    table = method.presets if recipe == "paper" else STRONG_PRESETS
    preset = next(options for needed, options in table if needed <= traits)
    preset = replace(
        preset,
        recipe=recipe,
        backbone=backbone.name,
        weights="none" if preset.weights == "none" else backbone.weights,
        augment=preset.augment and bool(backbone.load) and side > SMALL_SIDE,  # flips would destroy small glyphs
        backbone_lr_ratio=backbone.lr_ratio if preset is FINE_TUNED else 1.0,
        image_size=image_size_of(backbone, benchmark, side),
        val_fraction=benchmark.val_fraction,
        interpolation=backbone.interpolation,
        balance=benchmark.is_own,
    )
    if "epochs" in flags or "steps" in flags:
        preset = replace(preset, epochs=None, steps=None)
    preset = method.adapt(preset, traits, flags)
    settings: Flags = {name: getattr(preset, name) for name in used} | flags
    options = replace(Options(**settings), recipe=recipe)
    check_combination(options, backbone, "features" in traits)
    return options


def without_effect(flags: Flags, options: Options, dataset: Dataset, sources: list[str], backbone: Backbone) -> Flags:
    """Those of the flags that can change nothing in this run, each with the reason."""
    reasons = {}
    split_by_seed = [*sources, options.target] if dataset.benchmark.tests_on_val else sources
    domains = [dataset.domains[name].sample(options.max_images) for name in split_by_seed if name in dataset.domains]
    if "val_fraction" in flags and all("val" in given_parts(dataset.benchmark, domain) for domain in domains):
        reasons["val_fraction"] = f"{dataset.name} has its own validation sets"
    if not dataset.has_files:
        reasons |= dict.fromkeys(("interpolation", "pad"), f"{dataset.name} is not read from image files")
    if "features" in dataset.benchmark.traits:
        reasons["image_size"] = f"{dataset.name} holds features, not images"
    if not (options.a2 or options.a3):
        reasons |= dict.fromkeys(("aux_lr_ratio", "class_weights", "schedule"), "a2 and a3 are 0")
    if options.frozen:
        reasons |= dict.fromkeys(("freeze_bn", "backbone_lr_ratio"), "the backbone is frozen")
    elif "freeze_bn" in flags or "backbone_lr_ratio" in flags:
        with torch.device("meta"):
            layers = backbone.build((3, options.image_size, options.image_size))[0]
        if not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in layers.modules()):
            reasons["freeze_bn"] = f"{backbone.name} has no BatchNorm"
        if not list(layers.parameters()):
            reasons["backbone_lr_ratio"] = f"{backbone.name} has no layers below its hidden ones"
    return {name: reason for name, reason in reasons.items() if name in flags}


def check_combination(options: Options, backbone: Backbone, on_features: bool) -> None:
    if options.epochs and options.steps:
        raise UserError("give --epochs or --steps, not both")
    if options.image_size < backbone.min_size:
        raise UserError(f"--backbone {options.backbone} needs an --image-size of at least {backbone.min_size}")
    if options.backbone.startswith("resnet") and options.batch_size == 1 and options.image_size <= 32:
        raise UserError("BatchNorm needs more than one value per channel: raise --batch-size or --image-size")
    augmenting = any(getattr(options, name) for name in AUGMENTATIONS)
    if on_features and (options.backbone != "mlp" or augmenting):
        raise UserError(f"{options.dataset} holds features, not images: use --backbone mlp, with no augmentation")
    if not backbone.load and options.weights != "none":
        raise UserError(f"--weights is for pretrained backbones; --backbone {options.backbone} trains from scratch")
    if backbone.weights == "pretrained" and options.weights == "imagenet":
        raise UserError("a timm model's name says which weights it has: give --weights pretrained, or leave it out")
    if (options.frozen or options.head_steps) and options.weights == "none":
        raise UserError("--frozen and --head-steps keep the backbone as it starts, so they need a pretrained one")
    if options.frozen and (
        unusable := [flag(name) for name in (*AUGMENTATIONS, "head_steps") if getattr(options, name)]
    ):
        raise UserError(f"--frozen computes each image's features once, so it cannot have {', '.join(unusable)}")
    if options.anchored and (not backbone.describe or options.weights == "none"):
        raise UserError("--anchored needs a pretrained image-text model: add --backbone siglip2")
    if options.feature_dropout and not (options.frozen or on_features):
        raise UserError("--feature-dropout is for features that are computed once: add --frozen")
