"""Runs suites over their targets and seeds, then reports. Started again, it does only what is missing.

bash run_all.sh demo                             a suite
bash run_all.sh --dataset FOLDER                 DeepAll, Basic-Adv and ER on your own images
bash run_all.sh digits_dg --dataset FOLDER       a suite's methods on your own images
SEEDS="0 1" bash run_all.sh pacs_resnet18 --epochs 30
bash run_all.sh                                  every suite that this machine has the data and the hardware for
bash run_all.sh test                             the tests
"""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from cli import command, command_parser
from config import ABOUT, BENCHMARKS, COUNT, METHODS, SEED, Flags, Options, add_options, command_line
from downloads import find
from messages import UserError, note
from suites import FIGURE_1, SUITES, Suite, folder_suite


def parse_arguments(argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, Flags]:
    """The sweep's own arguments, and the flags for every run."""
    parser = command_parser(__doc__)
    parser.epilog = "suites:\n" + "\n".join(f"  {name:22}{suite.about}" for name, suite in SUITES.items())
    parser.epilog += f"\n  {FIGURE_1:22}ER, Figure 1"
    parser.add_argument("suites", nargs="*", metavar="SUITE")
    parser.add_argument("--seeds", "--seed", nargs="+", type=SEED, help="or set SEEDS (default: as many as the paper)")
    parser.add_argument("--targets", "--target", nargs="+", help="or set TARGETS (default: every domain)")
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="run only these")
    parser.add_argument("--jobs", type=COUNT, help="runs at a time (default: by the cores or GPUs)")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and stop")
    parser.add_argument("--slurm", action="store_true", help="run as a Slurm job array; SBATCH_* variables apply")
    passed_on = [name for name in ABOUT if name not in ("target", "seed")]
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


def default_suites(flags: Flags) -> list[str]:
    """What this machine can run, printed as a plan with the command for each suite left out."""
    from hardware import pick_device

    on_gpu, chosen = pick_device(flags.get("device", "auto")).type != "cpu", [FIGURE_1]
    note("plan:")
    for name, suite in SUITES.items():
        has_data = suite.dataset == "demo" or find(suite.dataset, flags.get("data_dir", Options.data_dir))
        obstacle = "no data" if not has_data else "no GPU" if suite.needs_gpu and not on_gpu else None
        note(f"  {name:22}{suite.about}" + (f". Left out ({obstacle}): bash run_all.sh {name}" if obstacle else ""))
        chosen += [] if obstacle else [name]
    note(f"  {FIGURE_1:22}ER, Figure 1")
    return chosen


def look_up(name: str) -> Suite:
    if name in SUITES:
        return SUITES[name]
    if name in BENCHMARKS or Path(name).is_dir():
        return folder_suite(name)
    raise UserError(f"'{name}' is neither a folder nor a suite. Choose from: {', '.join([*SUITES, FIGURE_1])}")


def list_jobs(suite: Suite, arguments: argparse.Namespace, flags: Flags) -> list[Flags]:
    """Seed by seed, so that a sweep cut short still has whole tables."""
    from datasets import domain_names

    name = flags.get("dataset", suite.dataset)
    domains = domain_names(name, flags.get("data_dir", Options.data_dir), download=not arguments.dry_run)
    targets = arguments.targets or [domain for domain in domains if domain not in flags.get("sources", ())]
    rows = [row for row in suite.rows if not arguments.methods or row["method"] in arguments.methods]
    if suite.open_to_any_method:
        if arguments.methods:
            rows = [{"method": method} for method in arguments.methods]
        elif len(flags.get("sources", domains[1:])) < 2 and targets != ["none"]:
            note("note: running deepall alone, because the other methods need two sources beside the target")
            rows = rows[:1]

    def job(row: Flags, target: str, seed: int) -> Flags:
        used = {key: value for key, value in flags.items() if row["method"] in ABOUT[key]["methods"]}
        return {"dataset": name, "target": target, "seed": seed} | row | used

    return [
        job(row, target, seed) for seed in arguments.seeds or range(suite.seeds) for row in rows for target in targets
    ]


def sweep(arguments: argparse.Namespace, flags: Flags) -> None:
    names, out = arguments.suites, flags.get("out", Options.out)
    if not names and "dataset" in flags:
        suites = [folder_suite(flags["dataset"])]
    else:
        names = names or default_suites(flags)
        suites = [look_up(name) for name in names if name != FIGURE_1]
    jobs = list({command_line(job): job for suite in suites for job in list_jobs(suite, arguments, flags)}.values())
    if suites and not jobs:
        raise UserError("these suites have no runs with those --methods and --sources")
    if arguments.dry_run:
        print(
            "\n".join(
                [
                    *map(command_line, jobs),
                    *[f"python simulation.py --out {shlex.quote(str(out))}"] * (FIGURE_1 in names),
                ]
            )
        )
        return
    if FIGURE_1 in names:
        from simulation import simulate

        print(simulate(out))
    if not jobs:
        return

    from dispatch import run_locally, run_on_slurm

    if arguments.slurm:
        outcomes = run_on_slurm(jobs, out, arguments.jobs)
    else:
        outcomes = run_locally(jobs, arguments.jobs, flags.get("device", "auto"))
    if finished := {outcome.folder for outcome in outcomes if outcome.folder}:
        from report import report

        print(report([out], out / "report", show=finished))
    failures = [f"\n{command_line(job)}\n  {it.error}" for job, it in zip(jobs, outcomes, strict=True) if it.error]
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} run(s) failed:{''.join(failures)}")


if __name__ == "__main__":
    with command():
        sweep(*parse_arguments())
