"""The settings of each recipe, method, dataset and backbone, and how they combine with the flags."""

from dataclasses import replace

from config import ABOUT, BENCHMARKS, BUILT_IN, CLASSICAL, DISENT, ER_FAMILY, FROM_SCRATCH, Flags, Options, flag
from messages import UserError, note

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
SMALL_SIDE = 64  # images up to this size get a small network, trained from scratch
MIN_SIDE = {"cnn": 16, "modern_cnn": 8, "alexnet": 63}
AUGMENTATIONS = ("augment", "shift_scale", "random_conv", "amplitude_mix")
VAL_FRACTION = {"pacs": 0.1, "vlcs": 0.3, "vlcs_decaf": 0.3}

SGD = dict(optimizer="sgd", weight_decay=5e-4, batch_size=64)

# Entropy Regularization, by the paper's table
ROTATED_MNIST = dict(lr=1e-4, steps=3000, a1=0.5, a2=0.005, a3=0.01)  # 1
ROTATED_CIFAR10 = dict(weights="none", augment=False, lr=1e-3, steps=2000, a1=0.5, a2=0.001, a3=0.1)  # 2
VLCS_DECAF = dict(SGD, lr=1e-3, aux_lr_ratio=1.0, epochs=30, a1=0.1, a2=0.1, a3=0.1)  # 3, MLP
VLCS_ALEXNET = dict(SGD, lr=1e-4, aux_lr_ratio=1.0, epochs=60, a1=0.1, a2=0.001, a3=0.05)  # 3, E2E
PACS_ALEXNET = dict(SGD, lr=1e-3, epochs=60, a1=0.5, a2=0.01, a3=0.05)  # 4
RESNET = dict(SGD, lr=1e-3, epochs=100, warmup=0.1, decay_at=(0.6,), a1=0.1, a2=0.001, a3=0.05)  # 6
# Not in the paper: a small network on any other data
SMALL = dict(lr=1e-3, steps=2000, decay_at=(0.8,), a1=0.1, a2=0.005, a3=0.01)

# DisEnt and its neural baselines, as the released code ran them
DIGITS_DG = dict(lr=1e-3, weight_decay=1e-3, batch_size=256, epochs=200, decay_at=(0.5,))
FINETUNE_DECAY_AT = (0.25, 0.5, 0.75)
DANN_ALPHA = 0.05
CONSTRAINTS = {"none": {}, "adv": dict(a1=0.1), "er": dict(a1=0.1, a2=0.005, a3=0.01)}
SEARCH_DOMAIN_DIMS, SEARCH_FIRST_ALPHA, SEARCH_ALPHAS = (16, 32, 64, 128), 0.5, (0.05, 0.1, 0.5, 1.0)

# The strong recipe, for every method; docs/strong.md says how it was chosen
STRONG = dict(lr=1e-3, batch_size=16, average=0.5, label_smoothing=0.1, a1=0.1, a2=0.005, a3=0.01)
STRONG_FROM_SCRATCH = dict(lr=2e-3, steps=2500, shift_scale=0.07, random_conv=0.6, amplitude_mix=0.25)
STRONG_PRETRAINED = dict(epochs=10, head_steps=500, freeze_bn=True, random_conv=0.3)
BACKBONE_LR_RATIO = dict(built_in=0.15, timm=0.004)
FROZEN = dict(epochs=None, steps=1000, augment=False, feature_dropout=0.5)
STRONG_POOLED_BATCH = 48

DEMO_ER, DEMO_MLP = dict(steps=300), dict(epochs=40, batch_size=64)


def is_rotated(dataset: str) -> bool:
    return dataset in ("rotated_mnist", "rotated_cifar10") or dataset.startswith("rotated:")


def recipe_of(flags: Flags) -> str:
    own_images = flags["dataset"] not in BENCHMARKS and not is_rotated(flags["dataset"])
    return flags.get("recipe", "strong" if own_images and flags["method"] in ER_FAMILY else "paper")


def backbone_of(flags: Flags, side: int) -> str:
    dataset, strong = flags["dataset"], recipe_of(flags) == "strong"
    if "backbone" in flags:
        return flags["backbone"]
    if dataset == "vlcs_decaf" or flags["method"] in CLASSICAL:
        return "mlp"
    if flags.get("frozen") or (strong and (side > SMALL_SIDE or dataset in ("pacs", "vlcs"))):
        # Other weights than its own cannot be DINOv2's, unless the user says so.
        return DINOV2_SMALL if flags.get("weights", "pretrained") == "pretrained" else "resnet18"
    if strong or flags["method"] not in ER_FAMILY:
        return "modern_cnn" if strong else "mlp"
    named = {"rotated_cifar10": "alexnet", "vlcs": "alexnet", "pacs": "resnet18"}
    return named.get(dataset, "cnn" if side <= SMALL_SIDE else "resnet18")


def default_image_size(backbone: str, dataset: str, side: int) -> int:
    if backbone in FROM_SCRATCH:
        return side if dataset in ("demo", "rotated_mnist") else 32
    if backbone in BUILT_IN:
        return SMALL_SIDE if side <= SMALL_SIDE and backbone != "alexnet" and dataset != "pacs" else 224
    from backbones import timm_config  # slow to import

    own = timm_config(backbone).input_size[-1]
    return 224 if "dinov2" in backbone else own  # it lists 518, the size of its last few pretraining steps


def er_preset(dataset: str, backbone: str) -> Flags:
    if backbone == "alexnet":
        return ROTATED_CIFAR10 if is_rotated(dataset) else VLCS_ALEXNET if dataset == "vlcs" else PACS_ALEXNET
    if backbone not in FROM_SCRATCH:
        return RESNET
    if is_rotated(dataset):
        return ROTATED_MNIST
    return {"vlcs_decaf": VLCS_DECAF, "demo": {**SMALL, **DEMO_ER}}.get(dataset, SMALL)


def mlp_preset(dataset: str, backbone: str) -> Flags:
    preset: Flags = dict(DIGITS_DG)
    if backbone not in FROM_SCRATCH:  # Adam at 1e-3 would wipe out the pretrained features
        preset |= dict(lr=5e-5, weight_decay=0.0, batch_size=64, epochs=30)
    return preset | (DEMO_MLP if dataset == "demo" else {})


def strong_preset(flags: Flags, backbone: str, pretrained: bool) -> Flags:
    preset: Flags = STRONG | ({} if flags["method"] in ER_FAMILY else dict(batch_size=STRONG_POOLED_BATCH))
    if flags.get("frozen") or flags["dataset"] == "vlcs_decaf":
        return preset | FROZEN
    if not pretrained:
        return preset | STRONG_FROM_SCRATCH | (DEMO_ER if flags["dataset"] == "demo" else {})
    ratio = BACKBONE_LR_RATIO["built_in" if backbone in BUILT_IN else "timm"]
    return preset | STRONG_PRETRAINED | dict(backbone_lr_ratio=ratio)


def neural_preset(flags: Flags, backbone: str, side: int) -> Flags:
    method, dataset = flags["method"], flags["dataset"]
    preset: Flags = dict(recipe=recipe_of(flags))
    if backbone not in FROM_SCRATCH:  # small images are often glyphs, which flips destroy
        preset |= dict(weights="imagenet" if backbone in BUILT_IN else "pretrained", augment=side > SMALL_SIDE)
    if preset["recipe"] == "strong" or flags.get("frozen"):  # neither paper has settings for a frozen backbone
        preset |= strong_preset(flags, backbone, (preset | flags).get("weights", "none") != "none")
    else:
        preset |= er_preset(dataset, backbone) if method in ER_FAMILY else mlp_preset(dataset, backbone)
    if method in DISENT:
        preset |= dict(a1=0.0, a2=0.0, a3=0.0) | CONSTRAINTS[flags.get("constraint", "none")]
    return preset | (dict(alpha=DANN_ALPHA) if method == "dann" else {})


def resolve(flags: Flags, side: int) -> Options:
    """Defaults, then the preset, then `flags`. `side` is the typical size of a source image, in pixels."""
    method, dataset = flags["method"], flags["dataset"]
    idle = [name for name in flags if name != "method" and method not in ABOUT[name]["methods"]]
    if idle:
        note(f"note: {method} does not use {', '.join(map(flag, idle))}")
    flags = {name: tuple(v) if isinstance(v, list) else v for name, v in flags.items() if name not in idle}

    backbone = backbone_of(flags, side)
    if flags.get("weights") == "pretrained" and backbone in BUILT_IN:
        flags["weights"] = "imagenet"
    preset: Flags = dict(
        backbone=backbone,
        image_size=default_image_size(backbone, dataset, side),
        val_fraction=0.0 if is_rotated(dataset) and method in ER_FAMILY else VAL_FRACTION.get(dataset, 0.2),
    )
    if method not in CLASSICAL:
        preset |= neural_preset(flags, backbone, side)
    if "epochs" in flags or "steps" in flags:
        preset |= dict(epochs=None, steps=None)
    preset = {name: value for name, value in preset.items() if method in ABOUT[name]["methods"]}
    options = Options(**preset | flags)
    check_combination(options)
    return options if options.a2 or options.a3 else replace(options, class_weights=True, aux_lr_ratio=0.1)


def check_combination(options: Options) -> None:
    if options.epochs and options.steps:
        raise UserError("give --epochs or --steps, not both")
    if options.image_size < (least := MIN_SIDE.get(options.backbone, 0)):
        raise UserError(f"--backbone {options.backbone} needs an --image-size of at least {least}")
    if options.backbone.startswith("resnet") and options.batch_size == 1 and options.image_size <= 32:
        raise UserError("BatchNorm needs more than one value per channel: raise --batch-size or --image-size")
    augmenting = [flag(name) for name in AUGMENTATIONS if getattr(options, name)]
    if options.dataset == "vlcs_decaf" and (options.backbone != "mlp" or augmenting):
        raise UserError("vlcs_decaf holds features, not images: use --backbone mlp, without --augment or its like")
    if options.backbone in FROM_SCRATCH and options.weights != "none":
        raise UserError(f"--weights is for pretrained backbones; --backbone {options.backbone} trains from scratch")
    if options.backbone not in BUILT_IN and options.weights == "imagenet":
        raise UserError("a timm model's name says which weights it has: give --weights pretrained, or leave it out")
    if (options.frozen or options.head_steps) and options.weights == "none":
        raise UserError("--frozen and --head-steps keep the backbone as it starts, so they need a pretrained one")
    if options.frozen and (unusable := augmenting + ["--head-steps"] * bool(options.head_steps)):
        raise UserError(f"--frozen computes each image's features once, so it cannot have {', '.join(unusable)}")
    if options.feature_dropout and not (options.frozen or options.dataset == "vlcs_decaf"):
        raise UserError("--feature-dropout is for features that are computed once: add --frozen")
    if options.method in DISENT:
        for name in ("a1", "a2", "a3"):
            if getattr(options, name) and name not in CONSTRAINTS[options.constraint]:
                raise UserError(f"{flag(name)} needs --constraint {'adv or er' if name == 'a1' else 'er'}")
