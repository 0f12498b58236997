"""The papers' settings for each method, dataset and backbone, and how they combine with the flags."""

from dataclasses import replace

from config import ABOUT, CLASSICAL, DISENT, ER_FAMILY, Flags, Options, flag
from messages import UserError, note

PRETRAINED = ("alexnet", "resnet18", "resnet50")
SMALL_SIDE = 64  # images up to this size get a small network, trained from scratch
MIN_SIDE = {"cnn": 16, "alexnet": 63}
VAL_FRACTION = {"pacs": 0.1, "vlcs": 0.3, "vlcs_decaf": 0.3}

IMAGENET = dict(weights="imagenet", augment=True)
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

DEMO_ER, DEMO_MLP = dict(steps=300), dict(epochs=40, batch_size=64)


def is_rotated(dataset: str) -> bool:
    return dataset in ("rotated_mnist", "rotated_cifar10") or dataset.startswith("rotated:")


def default_backbone(method: str, dataset: str, side: int) -> str:
    if method not in ER_FAMILY or dataset == "vlcs_decaf":
        return "mlp"
    named = {"rotated_cifar10": "alexnet", "vlcs": "alexnet", "pacs": "resnet18"}
    return named.get(dataset, "cnn" if side <= SMALL_SIDE else "resnet18")


def default_image_size(backbone: str, dataset: str, side: int) -> int:
    if backbone in PRETRAINED:
        small = side <= SMALL_SIDE and backbone != "alexnet" and dataset != "pacs"
        return SMALL_SIDE if small else 224
    return side if dataset in ("demo", "rotated_mnist") else 32


def er_preset(dataset: str, backbone: str) -> Flags:
    if backbone == "alexnet":
        return ROTATED_CIFAR10 if is_rotated(dataset) else VLCS_ALEXNET if dataset == "vlcs" else PACS_ALEXNET
    if backbone in PRETRAINED:
        return RESNET
    if is_rotated(dataset):
        return ROTATED_MNIST
    return {"vlcs_decaf": VLCS_DECAF, "demo": {**SMALL, **DEMO_ER}}.get(dataset, SMALL)


def mlp_preset(flags: Flags, backbone: str) -> Flags:
    preset: Flags = {**DIGITS_DG, **CONSTRAINTS[flags.get("constraint", "none")]}
    if backbone in PRETRAINED:  # Adam at 1e-3 would wipe out the pretrained features
        preset |= dict(lr=5e-5, weight_decay=0.0, batch_size=64, epochs=30)
    if flags["method"] == "dann":
        preset["alpha"] = DANN_ALPHA
    return preset | (DEMO_MLP if flags["dataset"] == "demo" else {})


def resolve(flags: Flags, side: int) -> Options:
    """Defaults, then the preset, then `flags`. `side` is the typical size of a source image, in pixels."""
    method, dataset = flags["method"], flags["dataset"]
    idle = [name for name in flags if name != "method" and method not in ABOUT[name]["methods"]]
    if idle:
        note(f"note: {method} does not use {', '.join(map(flag, idle))}")
    flags = {name: tuple(v) if isinstance(v, list) else v for name, v in flags.items() if name not in idle}

    backbone = flags.get("backbone", default_backbone(method, dataset, side))
    preset: Flags = dict(
        backbone=backbone,
        image_size=default_image_size(backbone, dataset, side),
        val_fraction=0.0 if is_rotated(dataset) and method in ER_FAMILY else VAL_FRACTION.get(dataset, 0.2),
    )
    if backbone in PRETRAINED:
        preset |= IMAGENET | dict(augment=side > SMALL_SIDE)  # small images are often glyphs, which flips destroy
    if method not in CLASSICAL:
        preset |= er_preset(dataset, backbone) if method in ER_FAMILY else mlp_preset(flags, backbone)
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
    if options.dataset == "vlcs_decaf" and (options.backbone != "mlp" or options.augment):
        raise UserError("vlcs_decaf holds features, not images: use --backbone mlp, without --augment")
    if options.backbone not in PRETRAINED and options.weights != "none":
        raise UserError(f"--weights is for {', '.join(PRETRAINED)}; --backbone {options.backbone} trains from scratch")
    if options.method in DISENT:
        for name in ("a1", "a2", "a3"):
            if getattr(options, name) and name not in CONSTRAINTS[options.constraint]:
                raise UserError(f"{flag(name)} needs --constraint {'adv or er' if name == 'a1' else 'er'}")
