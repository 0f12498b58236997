"""The experiments of run_all.sh, and its command line. This file needs no installed package."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import ABOUT, DOMAINBED, OWN_SETTINGS, SEED, Flags
from domaingen.reports.published import ALPHA_ROWS

ER_FAMILY = ("deepall", "basic_adv", "er")
VARIANTS = ("disent_final", "disent_latent", "disent_finetune")
DISENT_TABLE = ("svm", "rf", "adaboost", "mlp", "dann", *VARIANTS)


@dataclass(frozen=True)
class Suite:
    about: str
    dataset: str
    rows: tuple[Flags, ...]  # each runs on every target with every seed
    seeds: int
    targets: tuple[str, ...] = ()  # or else every domain
    needs_gpu: bool = False  # days or weeks on a CPU
    more_datasets: tuple[str, ...] = ()  # then it runs on those of them all that are present
    is_for_any_data: bool = False  # which may have too few domains for all its rows


def rows(methods: tuple[str, ...], **flags: object) -> tuple[Flags, ...]:
    return tuple({"method": method, **flags} for method in methods)


def paper(methods: tuple[str, ...] = ER_FAMILY, **flags: object) -> tuple[Flags, ...]:
    """A table keeps its paper's settings on a user's folder too."""
    return rows(methods, recipe="paper", **flags)


def strong(methods: tuple[str, ...] = ("deepall",), **flags: object) -> tuple[Flags, ...]:
    return rows(methods, recipe="strong", **flags)


ALEXNET = paper(backbone="alexnet")
ALEXNET_ER = paper(("er",), backbone="alexnet")
ALPHAS = (
    *(paper(("basic_adv",), backbone="alexnet", a1=a1)[0] for a1, a2, a3 in ALPHA_ROWS if not (a2 or a3)),
    *(ALEXNET_ER[0] | {"a1": a1, "a2": float(a2), "a3": float(a3)} for a1, a2, a3 in ALPHA_ROWS if a2 or a3),
)
UNWEIGHTED = ALEXNET_ER + paper(("er",), backbone="alexnet", class_weights=False)
TABLE_2_CNN = paper(backbone="cnn", lr=1e-3, steps=2000, a1=0.5, a2=0.001, a3=0.1)
SEARCHED = strong((*ER_FAMILY, "coral", "cdann", "groupdro", "mixup"), frozen=True, anchored=True, search=True)
FROZEN = strong(("deepall", "er"), frozen=True) + strong(frozen=True, backbone="vit_base_patch14_dinov2.lvd142m")
SMALL_PARTS = ("average", "label_smoothing", "shift_scale", "random_conv", "amplitude_mix")
WITHOUT_A_PART: tuple[Flags, ...] = ({"backbone": "cnn"}, *({part: 0.0} for part in SMALL_PARTS))
ABLATION = strong(("deepall", "er", "mlp", "disent_latent")) + tuple(strong()[0] | part for part in WITHOUT_A_PART)

SUITES = {
    "demo": Suite("both papers' methods, on built-in digits", "demo", rows((*ER_FAMILY, *DISENT_TABLE)), 1),
    "digits_dg": Suite("DisEnt, Table 1", "digits_dg", rows(DISENT_TABLE), 3),
    "disent_search": Suite(
        "DisEnt's search for the domain width and alpha", "digits_dg", rows(VARIANTS, search=True), 1
    ),
    "rotated_mnist": Suite("ER, Table 1", "rotated_mnist", paper(), 10),
    "rotated_mnist_alg1": Suite(
        "ER, Table 1, by the printed algorithm", "rotated_mnist", paper(("er",), schedule="alg1"), 1
    ),
    "rotated_cifar10": Suite("ER, Table 2", "rotated_cifar10", ALEXNET, 5, needs_gpu=True),
    "rotated_cifar10_cnn": Suite(
        "ER, Table 2's settings and outer angles, on the small CNN", "rotated_cifar10", TABLE_2_CNN, 5, ("0", "75")
    ),
    "vlcs_decaf": Suite("ER, Table 3, MLP", "vlcs_decaf", paper(), 20),
    "vlcs": Suite("ER, Table 3, end to end", "vlcs", ALEXNET, 20, needs_gpu=True),
    "pacs_alexnet": Suite("ER, Table 4", "pacs", ALEXNET, 5, needs_gpu=True),
    "pacs_alphas": Suite("ER, Table 5", "pacs", ALEXNET + ALPHAS, 5, needs_gpu=True),
    "pacs_unweighted": Suite("ER, without the class-weighted loss", "pacs", UNWEIGHTED, 5, needs_gpu=True),
    "pacs_resnet18": Suite("ER, Table 6", "pacs", paper(backbone="resnet18"), 5, needs_gpu=True),
    "pacs_resnet50": Suite("ER, Table 6", "pacs", paper(backbone="resnet50"), 5, needs_gpu=True),
    "strong_rotated_mnist": Suite("the strong recipe", "rotated_mnist", strong(), 3),
    "strong_digits": Suite("the strong recipe", "digits_dg", strong(), 3),
    "strong_pacs_resnet18": Suite("the strong recipe", "pacs", strong(backbone="resnet18"), 3, needs_gpu=True),
    "strong_pacs": Suite("the strong recipe, from DINOv2-S", "pacs", strong(), 3, needs_gpu=True),
    "frozen_pacs": Suite("on DINOv2's fixed features", "pacs", FROZEN, 3),
    "auto_pacs": Suite("what the sources choose", "pacs", rows(("deepall",), recipe="auto"), 3),
    "which_method": Suite("seven methods, equally searched, on frozen SigLIP 2", "pacs", SEARCHED, 3, needs_gpu=True),
    DOMAINBED: Suite(
        "DomainBed's protocol, on those of its five sets that are present",
        "pacs",
        rows(("deepall", "er", "coral"), recipe=DOMAINBED),
        3,
        needs_gpu=True,
        more_datasets=("vlcs", "office_home", "terra_incognita", "domain_net"),
    ),
    "ablation": Suite(
        "the strong recipe less each part, and with ER and DisEnt", "digits_dg", ABLATION, 3, needs_gpu=True
    ),
}
FIGURE_1 = "figure1"  # ER's simulated experiment, which has no targets or seeds to loop over


def folder_suite(dataset: str) -> Suite:
    return Suite("DeepAll, Basic-Adv and ER", dataset, rows(ER_FAMILY), 3, is_for_any_data=True)


def passed_on() -> list[str]:
    return [name for name in (*ABOUT, *OWN_SETTINGS) if name not in ("target", "seed", "jobs")]


def sweep_parser(description: str | None) -> argparse.ArgumentParser:
    suites = [f"  {name:22}{suite.about}" for name, suite in SUITES.items()]
    parser = command_parser(description, epilog="\n".join(["suites:", *suites, f"  {FIGURE_1:22}ER, Figure 1"]))
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE")
    add("--seeds", "--seed", nargs="+", type=SEED, help="Run these seeds, as SEEDS does. The default is the paper's.")
    add("--targets", "--target", nargs="+", help="Test on these domains, as TARGETS does. The default is each in turn.")
    add("--methods", nargs="+", help="Run these methods, with the suite's settings.")
    add_options(parser, ["jobs"])
    add("--dry-run", action="store_true", help="Print the commands and stop.")
    add("--slurm", action="store_true", help="Submit the runs as Slurm job arrays, with the SBATCH_* variables.")
    add("--slurm-task", type=Path, help=argparse.SUPPRESS)
    group = parser.add_argument_group("passed to each run that uses them")
    add_options(group, passed_on(), required=False, default=argparse.SUPPRESS)
    return parser


def parse_arguments(description: str | None, argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, Flags]:
    """The sweep's own arguments, and the flags for every run."""
    parser = sweep_parser(description)
    arguments = parser.parse_intermixed_args(sys.argv[1:] if argv is None else argv)
    for name in ("seeds", "targets"):
        text = os.environ.get(name.upper(), "").strip()
        if text and getattr(arguments, name) is None:
            try:
                words = shlex.split(text)
            except ValueError as error:
                parser.error(f"{name.upper()}: {error}. Quote names as in a shell, or use --{name}.")
            setattr(arguments, name, getattr(parser.parse_args([f"--{name}", *words]), name))
    return arguments, {name: value for name, value in vars(arguments).items() if name in passed_on()}
