"""How the flags and a recipe's presets become the options of a run. Nothing here depends on the hardware."""

from dataclasses import replace

import torch

from domaingen.data.domains import Benchmark, Dataset
from domaingen.data.splits import given_parts
from domaingen.data.tasks import choose_domains
from domaingen.errors import UserError, note_once
from domaingen.method import Presets, find_method
from domaingen.networks.backbones import DINOV2_SMALL, Backbone, find_backbone
from domaingen.options import DOMAINBED, Flags, Options, flag, with_flags

SMALL_SIDE = 64  # images up to this size get a small network, trained from scratch
IMAGE_TEXT = "siglip2"
TWO_BACKBONES = "siglip2+dinov2"
AUGMENTATIONS = ("augment", "shift_scale", "random_conv", "amplitude_mix")

# The strong recipe, for every neural method; docs/options.md says how it was chosen.
STRONG = Options(lr=1e-3, batch_size=16, average=0.5, label_smoothing=0.1, a1=0.1, a2=0.005, a3=0.01, augment=True)
ON_FEATURES = replace(STRONG, weights="pretrained", steps=1000, augment=False, feature_dropout=0.5)
ANCHORED = replace(ON_FEATURES, lr=5e-5, steps=500)
FITTED = replace(ON_FEATURES, lr=1e-5, steps=50, feature_dropout=0.0, label_smoothing=0.05)  # more would undo the fit
FROM_SCRATCH = replace(STRONG, lr=2e-3, steps=2500, shift_scale=0.07, random_conv=0.6, amplitude_mix=0.25)
FINE_TUNED = replace(STRONG, weights="pretrained", epochs=10, head_steps=500, freeze_bn=True, random_conv=0.3)
STRONG_PRESETS: Presets = (
    ({"frozen", "fit_head"}, FITTED),
    ({"frozen", "anchored"}, ANCHORED),
    ({"frozen"}, ON_FEATURES),
    ({"features"}, ON_FEATURES),
    ({"untrained", "quick"}, replace(FROM_SCRATCH, steps=300)),
    ({"untrained"}, FROM_SCRATCH),
    (set(), FINE_TUNED),
)

# DomainBed's defaults (Gulrajani and Lopez-Paz, 2021). The alphas are those of ER's Table 6.
ERM = Options(
    weights="pretrained",
    freeze_bn=True,
    lr=5e-5,
    steps=5001,
    augment=True,
    crop_area=0.7,
    jitter=0.3,
    greyscale=0.1,
    resplit=True,
    val_every=300,
    val_by_source=True,
    a1=0.1,
    a2=0.001,
    a3=0.05,
)
DOMAINBED_PRESETS: Presets = (
    ({"frozen"}, replace(ERM, augment=False)),
    ({"domain_net"}, replace(ERM, val_every=1000)),
    (set(), ERM),
)


def resolve(flags: Flags, dataset: Dataset) -> Options:
    """The options of a run, or an error if it cannot be done. It decodes no image."""
    flags = effective_flags(flags, dataset)
    options = on_preset(flags, dataset.benchmark, side_of_sources(flags, dataset))
    refuse_impossible(options, dataset.benchmark)
    find_method(options.method).refuse(dataset, options)
    return options


def side_of_sources(flags: Flags, dataset: Dataset) -> int:
    return dataset.side_of(dataset.sources_of(Options(target=flags["target"], sources=flags["sources"])))


def spelled_flags(flags: Flags, dataset: Dataset) -> Flags:
    """Those that the method uses, with the domains spelled as the dataset spells them."""
    used = ["method", *find_method(flags["method"]).option_names()]
    return {name: value for name, value in flags.items() if name in used} | choose_domains(dataset, flags)


def effective_flags(flags: Flags, dataset: Dataset) -> Flags:
    """Drops each flag that can change nothing, with a note."""
    given = flags
    flags = spelled_flags(given, dataset)
    unused = [flag(name) for name in given if name not in flags]
    if unused:
        note_once(f"note: {flags['method']} does not use {', '.join(unused)}")
    options = on_preset(flags, dataset.benchmark, side_of_sources(flags, dataset))
    for name, reason in without_effect(flags, options, dataset).items():
        if name in flags:
            note_once(f"note: {flag(name)} has no effect, because {reason}")
            del flags[name]
    return flags


def recipe_of(flags: Flags, benchmark: Benchmark) -> str:
    usual = find_method(flags["method"]).recipe_for_own_images if benchmark.is_own else "paper"
    recipe = flags.get("recipe", usual)
    if recipe == "paper" and flags.get("frozen"):  # no paper has a frozen backbone
        return "strong"
    return recipe


def backbone_of(flags: Flags, benchmark: Benchmark, side: int) -> str:
    if "backbone" in flags:
        return flags["backbone"]
    if recipe_of(flags, benchmark) == "paper" or "features" in benchmark.traits:
        return find_method(flags["method"]).papers_backbone(benchmark, side <= SMALL_SIDE)
    if flags.get("anchored"):
        return IMAGE_TEXT
    if recipe_of(flags, benchmark) == DOMAINBED:
        return "resnet50"
    if flags.get("fit_head") and "weights" not in flags:
        return TWO_BACKBONES
    if are_small(benchmark, side) and not flags.get("frozen"):
        return "modern_cnn"
    if flags.get("weights", "pretrained") == "pretrained":
        return DINOV2_SMALL
    return "resnet18"  # what `imagenet`, or a file of weights, most likely means


def are_small(benchmark: Benchmark, side: int) -> bool:
    return side <= SMALL_SIDE and "photos" not in benchmark.traits


def image_size_of(backbone: Backbone, benchmark: Benchmark, side: int) -> int:
    if "own_size" in benchmark.traits and not backbone.is_pretrained:
        return side
    return backbone.size_for_small_images if are_small(benchmark, side) else backbone.image_size


def traits_of(backbone: Backbone, benchmark: Benchmark, flags: Flags) -> set[str]:
    """What a table of presets can ask for."""
    applies = {
        backbone.name: True,
        benchmark.name: not benchmark.is_own,
        "small": not backbone.is_pretrained,
        "untrained": flags.get("weights", backbone.weights) == "none",
        "frozen": flags.get("frozen"),
        "anchored": flags.get("anchored"),
        "fit_head": flags.get("fit_head"),
    }
    return {*benchmark.traits, *(trait for trait in applies if applies[trait])}


def on_preset(flags: Flags, benchmark: Benchmark, side: int) -> Options:
    """The preset, overridden by the flags. `side` is the typical size of a source image, in pixels."""
    method = find_method(flags["method"])
    recipe = recipe_of(flags, benchmark)
    backbone = find_backbone(backbone_of(flags, benchmark, side))
    if flags.get("weights") == "pretrained" and backbone.is_pretrained:
        flags = flags | {"weights": backbone.weights}
    traits = traits_of(backbone, benchmark, flags)
    table = {"paper": method.presets, DOMAINBED: DOMAINBED_PRESETS}.get(recipe, STRONG_PRESETS)
    preset = next(options for needed, options in table if needed <= traits)
    preset = replace(
        preset,
        recipe=recipe,
        backbone=backbone.name,
        weights="none" if preset.weights == "none" else backbone.weights,
        augment=preset.augment and backbone.is_pretrained and side > SMALL_SIDE,  # flips would destroy small glyphs
        backbone_lr_ratio=backbone.lr_ratio if preset is FINE_TUNED else 1.0,
        image_size=image_size_of(backbone, benchmark, side),
        val_fraction=preset.val_fraction if preset.resplit else benchmark.val_fraction,
        resplit=preset.resplit and not benchmark.is_own,  # a user's images keep their guard against leaks
        interpolation=backbone.interpolation,
        balance=benchmark.is_own,
    )
    if "epochs" in flags or "steps" in flags:
        preset = replace(preset, epochs=None, steps=None)
    preset = method.adapt(preset, traits, flags)
    defaults = method.defaults()
    from_preset = {name: getattr(preset, name) for name in method.option_names() if name not in defaults.own}
    return with_flags(defaults, from_preset | flags | {"recipe": recipe})


def without_effect(flags: Flags, options: Options, dataset: Dataset) -> dict[str, str]:
    """Options that can change nothing in this run, each with the reason."""
    reasons = {}
    if "val_fraction" in flags and not options.resplit and has_own_validation(dataset, options):
        reasons["val_fraction"] = f"{dataset.name} has its own validation sets"
    if dataset.benchmark.is_own:
        reasons["resplit"] = "your own images are split with a guard against leaks"
    if not options.augment:
        reasons |= dict.fromkeys(("crop_area", "jitter", "greyscale"), "--augment is off")
    if not dataset.has_files:
        reasons |= dict.fromkeys(("interpolation", "pad"), f"{dataset.name} is not read from image files")
    if "features" in dataset.benchmark.traits:
        reasons["image_size"] = f"{dataset.name} holds features, not images"
    if not (options.a2 or options.a3):
        reasons |= dict.fromkeys(("aux_lr_ratio", "class_weights", "schedule"), "a2 and a3 are 0")
    if options.frozen:
        reasons |= dict.fromkeys(("freeze_bn", "backbone_lr_ratio"), "the backbone is frozen")
    elif "freeze_bn" in flags or "backbone_lr_ratio" in flags:
        backbone = find_backbone(options.backbone)
        side = max(options.image_size, backbone.min_size)
        with torch.device("meta"):
            layers, _ = backbone.build((3, side, side))
        if not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in layers.modules()):
            reasons["freeze_bn"] = f"{backbone.name} has no BatchNorm"
        if not list(layers.parameters()):
            reasons["backbone_lr_ratio"] = f"{backbone.name} has no layers below its hidden ones"
    return reasons


def has_own_validation(dataset: Dataset, options: Options) -> bool:
    names = dataset.sources_of(options)
    if dataset.benchmark.tests_on_val and options.target in dataset.domains:
        names.append(options.target)
    domains = (dataset.domains[name].sample(options.max_images) for name in names)
    return all("val" in given_parts(dataset.benchmark, domain) for domain in domains)


def refuse_impossible(options: Options, benchmark: Benchmark) -> None:
    backbone = find_backbone(options.backbone)
    on_features = "features" in benchmark.traits
    augmentations = [flag(name) for name in AUGMENTATIONS if getattr(options, name)]
    if options.epochs and options.steps:
        raise UserError("give --epochs or --steps, not both")
    if options.trials and not options.search:
        raise UserError("--trials is the size of a search: add --search")
    if options.image_size < backbone.min_size:
        raise UserError(f"--backbone {options.backbone} needs an --image-size of at least {backbone.min_size}")
    if options.backbone.startswith("resnet") and options.batch_size == 1 and options.image_size <= 32:
        raise UserError("BatchNorm needs more than one value per channel: raise --batch-size or --image-size")
    if on_features and (options.backbone != "mlp" or augmentations):
        raise UserError(f"{options.dataset} holds features, not images: use --backbone mlp, with no augmentation")
    if not backbone.is_pretrained and options.weights != "none":
        raise UserError(f"--weights is for pretrained backbones; --backbone {options.backbone} trains from scratch")
    if backbone.weights == "pretrained" and options.weights == "imagenet":
        raise UserError("a timm model's name says which weights it has: give --weights pretrained, or leave it out")
    if (options.frozen or options.head_steps) and options.weights == "none":
        raise UserError("--frozen and --head-steps keep the backbone as it starts, so they need a pretrained one")
    if options.frozen and (augmentations or options.head_steps):
        unusable = ", ".join(augmentations) or "--head-steps"
        raise UserError(f"--frozen computes each image's features once, so it cannot have {unusable}")
    if options.anchored and (not backbone.text_embeddings or options.weights == "none"):
        raise UserError("--anchored needs a pretrained image-text model: add --backbone siglip2")
    if options.recipe == DOMAINBED and "deepall" not in (options.method, *find_method(options.method).baselines()):
        raise UserError(f"--recipe {DOMAINBED} is for deepall and the methods built on it, not for {options.method}")
    if options.fit_head and not options.frozen:
        raise UserError("--fit-head is for features that are computed once: add --frozen")
    if options.vary_camera and (on_features or (options.frozen and not options.fit_head)):
        raise UserError("--vary-camera needs images to change, or with --frozen a fitted head: add --fit-head")
    if options.precision == "int8" and not options.frozen:
        raise UserError("--precision int8 is for a frozen backbone: add --frozen, or leave it out")
