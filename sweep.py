"""Runs suites over their targets and seeds, then reports. Started again, it does only what is missing.

bash run_all.sh demo                             a suite
bash run_all.sh --dataset FOLDER_OR_CSV          DeepAll, Basic-Adv and ER on your own images
bash run_all.sh digits_dg --dataset FOLDER       a suite's methods on your own images
SEEDS="0 1" bash run_all.sh pacs_resnet18 --epochs 30
bash run_all.sh                                  every suite that this machine has the data and the hardware for
bash run_all.sh test                             the tests
"""

from domaingen.sweeps.arguments import parse_arguments

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    given = parse_arguments(__doc__)

import argparse
import shlex
import sys
from pathlib import Path

from datasets import BENCHMARKS, is_missing
from domaingen.algorithm import find_method
from domaingen.cli import INSTALLED, command_line, program
from domaingen.errors import UserError, clear_errors, note
from domaingen.hardware import pick_device
from domaingen.options import NO_TARGET, Flags, Options
from domaingen.selection import Outcome, follow
from domaingen.sweeps.slurm import run_on_slurm, run_slurm_task
from domaingen.sweeps.suites import FIGURE_1, SUITES, Suite, folder_suite
from experiment import Experiment
from report import report
from simulation import simulate

THIS_SCRIPT = [sys.executable, "-P", "-m", "domaingen.sweep"] if INSTALLED else [sys.executable, __file__]


def default_suites(flags: Flags) -> list[str]:
    """What this machine can run, printed as a plan with the command for each suite left out."""
    on_gpu, chosen = pick_device(flags.get("device", "auto")).type != "cpu", [FIGURE_1]
    note("plan:")
    for name, suite in SUITES.items():
        has_data = not is_missing(suite.dataset, flags.get("data_dir", Options.data_dir))
        obstacle = "no data" if not has_data else "no GPU" if suite.needs_gpu and not on_gpu else None
        note(f"  {name:22}{suite.about}" + (f". Left out ({obstacle}): bash run_all.sh {name}" if obstacle else ""))
        chosen += [] if obstacle else [name]
    note(f"  {FIGURE_1:22}ER, Figure 1")
    return chosen


def look_up(name: str) -> Suite:
    if name in SUITES:
        return SUITES[name]
    if name in BENCHMARKS or Path(name).exists():
        return folder_suite(name)
    raise UserError(f"'{name}' is neither a folder nor a suite. Choose from: {', '.join([*SUITES, FIGURE_1])}")


def list_jobs(experiment: Experiment, suite: Suite, arguments: argparse.Namespace, flags: Flags) -> list[Flags]:
    """Seed by seed, so that a sweep cut short still has whole tables."""
    name = flags.get("dataset", suite.dataset)
    data_dir = flags.get("data_dir", Options.data_dir)
    unread = arguments.dry_run and is_missing(name, data_dir)
    domains = list(BENCHMARKS[name].domains if unread else experiment.dataset(flags | {"dataset": name}).domains)
    targets = (
        arguments.targets
        or list(suite.targets)
        or [domain for domain in domains if domain not in flags.get("sources", ())]
    )
    if len(domains) == 1 and not arguments.targets:
        targets = [NO_TARGET]
    rows = [row for row in suite.rows if not arguments.methods or row["method"] in arguments.methods]
    if suite.open_to_any_method:
        if arguments.methods:
            rows = [{"method": method} for method in arguments.methods]
        elif len(flags.get("sources", domains if targets == [NO_TARGET] else domains[1:])) < 2:
            note("note: running deepall alone, because the other methods need two sources beside the target")
            rows = rows[:1]

    def job(row: Flags, target: str, seed: int) -> Flags:
        used = {key: value for key, value in flags.items() if key in find_method(row["method"]).option_names()}
        return {"dataset": name, "target": target, "seed": seed} | row | used

    return [
        job(row, target, seed) for seed in arguments.seeds or range(suite.seeds) for row in rows for target in targets
    ]


def sweep(arguments: argparse.Namespace, flags: Flags) -> None:
    names, out, experiment = arguments.suites, flags.get("out", Options.out), Experiment()
    if not names and "dataset" in flags:
        suites = [folder_suite(flags["dataset"])]
    else:
        names = names or default_suites(flags)
        suites = [look_up(name) for name in names if name != FIGURE_1]
    jobs = list(
        {command_line(job): job for suite in suites for job in list_jobs(experiment, suite, arguments, flags)}.values()
    )
    if suites and not jobs:
        raise UserError("these suites have no runs with those --methods and --sources")
    if arguments.dry_run:
        figure = [shlex.join([*program("simulation"), "--out", str(out)])] if FIGURE_1 in names else []
        print("\n".join([*map(command_line, jobs), *figure]))
        return
    if FIGURE_1 in names:
        print(simulate(out))
    if not jobs:
        return

    def run_jobs(batch: list[Flags]) -> list[Outcome]:
        if arguments.slurm:
            return run_on_slurm(batch, out, arguments.jobs, [*THIS_SCRIPT, "--slurm-task"])
        return experiment.run_in_parallel(batch, arguments.jobs)

    chosen = follow([experiment.plan(job | {"role": "sweep"}) for job in jobs], run_jobs)
    ready = [job for job in chosen if not isinstance(job, UserError)]
    ran = iter(run_jobs(ready) if ready else [])
    outcomes = [Outcome(error=str(job)) if isinstance(job, UserError) else next(ran) for job in chosen]
    experiment.workers.close()
    if finished := {Path(outcome.folder).name for outcome in outcomes if outcome.folder}:
        print(report([out], out / "report", show=finished))
    failures = [f"\n{command_line(job)}\n  {it.error}" for job, it in zip(jobs, outcomes, strict=True) if it.error]
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} run(s) failed:{''.join(failures)}")


if __name__ == "__main__":
    with clear_errors():
        if given[0].slurm_task:
            run_slurm_task(given[0].slurm_task, Experiment().run)
        sweep(*given)
