"""The command line of sweep.py and run_all.sh. It needs no installed package."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from domaingen.cli import add_options, command_parser
from domaingen.options import ABOUT, SEED, Flags
from domaingen.sweeps.suites import FIGURE_1, SUITES


def parse_arguments(description: str | None, argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, Flags]:
    """The sweep's own arguments, and the flags for every run."""
    parser = command_parser(description)
    parser.epilog = "suites:\n" + "\n".join(f"  {name:22}{suite.about}" for name, suite in SUITES.items())
    parser.epilog += f"\n  {FIGURE_1:22}ER, Figure 1"
    parser.add_argument("suites", nargs="*", metavar="SUITE")
    parser.add_argument("--seeds", "--seed", nargs="+", type=SEED, help="or set SEEDS (default: as many as the paper)")
    parser.add_argument("--targets", "--target", nargs="+", help="or set TARGETS (default: every domain)")
    parser.add_argument("--methods", nargs="+", help="run only these")
    add_options(parser, ["jobs"])
    parser.add_argument("--dry-run", action="store_true", help="print the commands and stop")
    parser.add_argument("--slurm", action="store_true", help="run as a Slurm job array; SBATCH_* variables apply")
    parser.add_argument("--slurm-task", type=Path, help=argparse.SUPPRESS)
    passed_on = [name for name in ABOUT if name not in ("target", "seed", "jobs")]
    group = parser.add_argument_group("passed to each run that uses them")
    add_options(group, passed_on, required=False, default=argparse.SUPPRESS)

    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_intermixed_args(argv)
    for name in ("seeds", "targets"):
        if getattr(arguments, name) is None and (text := os.environ.get(name.upper(), "").strip()):
            try:
                words = shlex.split(text)
            except ValueError as error:
                parser.error(f"{name.upper()}: {error}. Quote names as in a shell, or use --{name}.")
            setattr(arguments, name, getattr(parser.parse_args([f"--{name}", *words]), name))
    return arguments, {name: value for name, value in vars(arguments).items() if name in passed_on}
