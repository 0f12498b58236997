"""Whether bf16 changes results: short runs at both precisions, paired by seed.

python -m benchmarks.precision DATA [--jobs cnn mlp resnet18] [--csv FILE]

A CPU without bf16 computes each product in fp32 from the rounded inputs and rounds the result, as bf16 hardware does.
"""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import train_baselines as train_baselines
from domaingen.cli import command_parser
from domaingen.errors import clear_errors
from domaingen.hardware import has_bf16, pick_device
from domaingen.options import Flags
from domaingen.reports.comparison import mean_and_interval, mean_and_spread
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv
from experiment import run_command

DIGITS = {"dataset": "digits4", "target": "mnist_m"}
JOBS: dict[str, Flags] = {
    "cnn": {"method": "er", "recipe": "paper", **DIGITS, "steps": 300},
    "mlp": {"method": "disent_latent", **DIGITS, "epochs": 8},
    "resnet18": {"method": "er", "dataset": "pacs", "target": "photo", "image_size": 64, "batch_size": 8, "steps": 150},
}


class FastEmulation(TorchDispatchMode):
    PRODUCTS = ("mm", "addmm", "convolution", "convolution_backward")

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.split(".")[0] not in self.PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        exact = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, exact)


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=4, help="how many (default: 4)")
    parser.add_argument("--csv", type=Path)
    arguments = parser.parse_args()
    rows = []
    native = has_bf16(pick_device("auto"))
    for job in arguments.jobs:
        results: dict[str, list[dict[str, Any]]] = {"fp32": [], "bf16": []}
        for precision, found in results.items():
            for seed in range(arguments.seeds):
                with (
                    tempfile.TemporaryDirectory() as out,
                    nullcontext() if native or precision == "fp32" else FastEmulation(),
                ):
                    flags = {"precision": precision, "seed": seed, "data_dir": arguments.data, "out": Path(out)}
                    found.append(run_command(JOBS[job] | flags).result)
        for score in ("val_acc", "test_acc"):
            fp32, bf16 = ([result[score] for result in found] for found in results.values())
            difference = mean_and_interval([b - a for a, b in zip(fp32, bf16, strict=True)])
            cells = {
                "fp32": str(mean_and_spread(fp32)),
                "bf16": str(mean_and_spread(bf16)),
                "difference": f"bf16 {difference}",
            }
            rows.append({"job": job, "score": score, **cells, "arithmetic": "native" if native else "emulated"})
    print(as_text([list(rows[0]), *(list(row.values()) for row in rows)]))
    if arguments.csv:
        write_csv(arguments.csv, rows)


if __name__ == "__main__":
    with clear_errors():
        main()
