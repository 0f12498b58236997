"""ER's Figure 1: which of two features each objective prefers, on simulated data.

The paper does not publish its distributions. Here x0 is alike in both domains, and x1 is easier but shifted.
"""

from pathlib import Path

from domaingen.cli import command_parser

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="Write under this folder. The default is runs.")
    arguments = parser.parse_args()

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy

from domaingen.errors import clear_errors
from domaingen.logs import replace_images
from domaingen.reports.plotting import new_figure, save_figure
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv
from models import Head

CLASS_MEANS = torch.tensor([-2.0, 0.0, 2.0])
SPREAD = torch.tensor([0.8, 0.35])  # of x0 and x1
SHIFT = torch.tensor([0.0, 0.5])  # of the second domain
PER_CLASS = 1000


def draw(generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Points, classes and domains: two domains of three Gaussian classes."""
    d, y = torch.cartesian_prod(torch.arange(2), torch.arange(3)).repeat_interleave(PER_CLASS, 0).T
    return CLASS_MEANS[y, None] + SHIFT * d[:, None] + SPREAD * torch.randn(len(y), 2, generator=generator), y, d


def least_cross_entropy(x: Tensor, labels: Tensor, new_x: Tensor, new_labels: Tensor) -> float:
    """Of a small classifier that is trained to convergence, on new points."""
    head = Head((16,)).build(1, int(labels.max()) + 1)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(400):
        optimizer.zero_grad()
        cross_entropy(head(x), labels).backward()
        optimizer.step()
    return cross_entropy(head(new_x), new_labels).item()


def objectives(seed: int = 0) -> dict[str, dict[str, float]]:
    """With F fixed to one coordinate and every head at its best. Lower is preferred; all alphas are 1."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    x, y, d = draw(generator)
    new_x, _, _ = draw(generator)
    losses = {}
    for i in range(2):
        z = x[:, i, None]
        new_z = new_x[:, i, None]
        l_cls = least_cross_entropy(z, y, new_z, y)
        l_adv = -least_cross_entropy(z, d, new_z, d)
        l_er = -sum(least_cross_entropy(z[own], y[own], new_z[own], y[own]) for own in (d == 0, d == 1)) / 2
        losses[f"x{i}"] = {
            "cls": l_cls,
            "adv": l_adv,
            "er": l_er,
            "cls+adv": l_cls + l_adv,
            "cls+adv+er": l_cls + l_adv + l_er,
        }
    return losses


def plot() -> Figure:
    x, y, d = (values.numpy() for values in draw(torch.Generator().manual_seed(0)))
    figure = new_figure(10, 3.4)
    axes = figure.subplot_mosaic([["0", "x0", "1"], ["0", "x1", "1"]])
    for domain in range(2):
        points = x[d == domain]
        axes[str(domain)].scatter(
            points[:, 0], points[:, 1], c=[f"C{label}" for label in y[d == domain]], s=3, linewidths=0
        )
        axes[str(domain)].set(title=f"Domain {domain}, by class", xlabel="x0", ylabel="x1", xlim=(-5, 5), ylim=(-4, 4))
        for i in range(2):
            density, edges = np.histogram(points[:, i], 60, (-5, 5), density=True)
            axes[f"x{i}"].stairs(
                density, edges, color="k", linestyle=("solid", "dotted")[domain], label=f"domain {domain}"
            )
            axes[f"x{i}"].set(title=f"Marginal of x{i}", yticks=[])
    axes["x1"].legend(frameon=False, fontsize=7, loc="upper left")
    return figure


def simulate(out: Path) -> str:
    folder = out / "report" / "figure1"
    losses = objectives()
    replace_images(folder, [save_figure(plot(), folder / "figure1.png")])
    rows = [
        {"feature": name, **{term: f"{value:.3f}" for term, value in terms.items()}} for name, terms in losses.items()
    ]
    write_csv(folder / "losses.csv", rows)
    table = as_text([list(rows[0]), *(list(row.values()) for row in rows)])
    return f"ER, Figure 1: losses for each feature (lower is preferred)\n\n{table}\n\nwritten to {folder}\n"


if __name__ == "__main__":
    with clear_errors():
        print(simulate(arguments.out))
