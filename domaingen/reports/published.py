"""The accuracies that the two papers and DomainBed report, and how to tell that a run followed their protocol."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Row = tuple[float, ...]  # one for each target, then their mean


@dataclass(frozen=True)
class PublishedTable:
    title: str
    dataset: str
    backbone: str
    targets: tuple[str, ...]
    train_sizes: Container[int]  # with the whole benchmark and the paper's split
    rows: Mapping[str, Row]


TURNS = ("0", "15", "30", "45", "60", "75")
VLCS = ("pascal", "labelme", "caltech", "sun")
VLCS_SIZES = range(4500, 7000)
PACS = ("art_painting", "cartoon", "photo", "sketch")
PACS_SIZES = (7137, 6870, 7478, 5446, 7136, 6869, 7477)  # the last three: without Dassl's unreadable sketch

TABLES = (
    PublishedTable("ER, Table 1", "rotated_mnist", "cnn", TURNS, (5000,), {
        "deepall": (88.37, 99.13, 99.28, 99.09, 99.14, 87.48, 95.42),
        "basic_adv": (88.88, 99.10, 99.25, 99.25, 99.16, 89.06, 95.78),
        "er": (90.09, 99.24, 99.27, 99.31, 99.45, 90.81, 96.36),
    }),
    PublishedTable("ER, Table 2", "rotated_cifar10", "alexnet", TURNS, (25000,), {
        "deepall": (71.28, 97.94, 99.14, 99.06, 99.07, 76.59, 90.51),
        "basic_adv": (75.85, 99.03, 99.16, 99.14, 99.29, 81.14, 92.27),
        "er": (77.91, 99.05, 99.33, 99.39, 99.40, 80.12, 92.53),
    }),
    PublishedTable("ER, Table 3 (MLP)", "vlcs_decaf", "mlp", VLCS, VLCS_SIZES, {
        "deepall": (70.07, 60.54, 93.83, 65.95, 72.60),
        "basic_adv": (70.47, 60.94, 93.84, 66.05, 72.82),
        "er": (70.54, 60.81, 94.44, 66.11, 72.97),
    }),
    PublishedTable("ER, Table 3 (E2E)", "vlcs", "alexnet", VLCS, VLCS_SIZES, {
        "deepall": (73.11, 58.07, 97.15, 68.79, 74.28),
        "basic_adv": (72.79, 58.53, 97.00, 68.70, 74.26),
        "er": (73.24, 58.26, 96.92, 69.10, 74.38),
    }),
    PublishedTable("ER, Tables 4 and 5", "pacs", "alexnet", PACS, PACS_SIZES, {
        "deepall": (68.35, 70.14, 90.83, 64.98, 73.57),
        "basic_adv": (71.34, 70.11, 88.86, 70.91, 75.31),
        "er": (71.34, 70.29, 89.92, 71.15, 75.67),
    }),
    PublishedTable("ER, Table 6", "pacs", "resnet18", PACS, PACS_SIZES, {
        "deepall": (78.93, 75.02, 96.60, 70.48, 80.25),
        "basic_adv": (80.54, 75.21, 96.67, 70.65, 80.77),
        "er": (80.70, 76.40, 96.65, 71.77, 81.38),
    }),
    PublishedTable("ER, Table 6", "pacs", "resnet50", PACS, PACS_SIZES, {
        "deepall": (86.18, 76.79, 98.14, 74.66, 83.94),
        "basic_adv": (87.11, 78.65, 98.22, 76.48, 85.11),
        "er": (87.51, 79.31, 98.25, 76.30, 85.34),
    }),
    PublishedTable("DisEnt, Table 1", "digits_dg", "mlp", ("mnist", "mnist_m", "svhn", "syn"), (14400,), {
        "adaboost": (67.10, 25.09, 22.81, 34.17, 37.29),
        "rf": (79.06, 25.74, 32.08, 42.09, 44.74),
        "svm": (73.92, 29.90, 32.17, 55.37, 47.84),
        "mlp": (89.58, 52.62, 52.71, 68.36, 65.81),
        "dann": (88.79, 51.33, 52.07, 69.61, 65.45),
        "disent_final": (90.12, 53.23, 53.80, 68.32, 66.37),
        "disent_latent": (90.62, 53.67, 52.74, 69.06, 66.52),
        "disent_finetune": (89.73, 53.73, 53.50, 69.35, 66.58),
    }),
)  # fmt: skip

# ER's Table 5 by (a1, a2, a3), on PACS with AlexNet. Its other three rows are Table 4's.
ALPHA_ROWS: dict[tuple[float, float, float], Row] = {
    (1.0, 0, 0): (64.46, 64.07, 83.48, 66.70, 69.68),
    (0.1, 0, 0): (68.22, 70.13, 90.60, 64.61, 73.39),
    (0.5, 0.05, 0): (70.83, 70.06, 89.25, 71.34, 75.37),
    (0.5, 0.01, 0): (71.05, 70.29, 89.44, 70.06, 75.21),
    (0.5, 0.001, 0): (71.72, 69.84, 88.88, 70.85, 75.32),
    (0.5, 0, 0.5): (68.92, 69.62, 89.99, 70.04, 74.74),
    (0.5, 0, 0.1): (71.04, 69.78, 89.68, 70.95, 75.36),
    (0.5, 0, 0.05): (71.59, 68.97, 89.57, 69.81, 74.99),
    (0.5, 0.05, 0.1): (71.09, 69.55, 89.56, 71.31, 75.37),
    (0.5, 0.01, 0.1): (70.91, 70.05, 89.80, 71.46, 75.56),
    (0.5, 0.005, 0.1): (70.95, 69.78, 89.56, 71.00, 75.32),
    (0.5, 0.05, 0.05): (70.55, 69.57, 89.33, 70.40, 74.96),
    (0.5, 0.005, 0.05): (70.51, 69.60, 89.69, 71.51, 75.33),
}
UNWEIGHTED_MEAN = 75.58  # section 3.3, on PACS with AlexNet
WITHIN_PROTOCOL = {"schedule", "grid"}  # the papers print Algorithm 1 and searched the grids


class PublishedERM(NamedTuple):
    title: str
    images: int
    mean: float
    by_target: Mapping[str, float]


# With selection on the sources, from DomainBed's domainbed/results/2020_10_06_7df6f06/results.tex.
ERM_LABEL = "ERM as published (searched)"
DOMAINBED_ERM = {
    "pacs": PublishedERM("PACS", 9_991, 85.5, {"art_painting": 84.7, "cartoon": 80.8, "photo": 97.2, "sketch": 79.3}),
    "vlcs": PublishedERM("VLCS", 10_729, 77.5, {"caltech": 97.7, "labelme": 64.3, "sun": 73.4, "pascal": 74.6}),
    "office_home": PublishedERM("OfficeHome", 15_588, 66.5, {
        "art": 61.3, "clipart": 52.4, "product": 75.8, "real_world": 76.6,
    }),
    "terra_incognita": PublishedERM("TerraInc.", 24_788, 46.1, {
        "location_100": 49.8, "location_38": 42.1, "location_43": 56.9, "location_46": 35.7,
    }),
    "domain_net": PublishedERM("DomainNet", 586_575, 40.9, {
        "clipart": 58.1, "infograph": 18.8, "painting": 46.7, "quickdraw": 12.2, "real": 59.6, "sketch": 49.8,
    }),
}  # fmt: skip


def published_scores(
    config: Mapping[str, Any], overrides: set[str], n_train: int
) -> tuple[str, dict[str | None, float]]:
    """The paper's table and its figures by target (None for the mean); nothing where the protocol differs."""
    changed = overrides - WITHIN_PROTOCOL
    if config.get("recipe", "paper") != "paper":
        return "", {}
    for table in TABLES:
        backbone = config.get("backbone", "mlp").removeprefix("wide_")  # the paper gives its CNN no widths
        if (table.dataset, table.backbone) != (config["dataset"], backbone):
            continue
        row = None if changed else table.rows.get(config["method"])
        if n_train not in table.train_sizes:
            break
        if (table.dataset, table.backbone) == ("pacs", "alexnet") and config["method"] in table.rows:
            if changed == {"class_weights"}:
                return "ER, section 3.3", {None: UNWEIGHTED_MEAN}
            if changed and changed <= {"a1", "a2", "a3"}:
                row = ALPHA_ROWS.get((config["a1"], config.get("a2", 0), config.get("a3", 0)))
        if row:
            return table.title, dict(zip((*table.targets, None), row, strict=True))
    return "", {}
