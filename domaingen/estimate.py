"""One estimate of how long a command with --recipe auto will take."""

import json
from collections import defaultdict
from math import ceil

from domaingen.data.domains import Dataset
from domaingen.errors import UserError, held_notes, note
from domaingen.features import cached_count
from domaingen.hardware import gflops
from domaingen.heads import RETAKEN_IMAGES, uses_other_cameras
from domaingen.method import METHODS, Method, find_method
from domaingen.networks.backbones import find_backbone
from domaingen.options import NAMED_WEIGHTS, Flags, Options
from domaingen.presets import resolve
from domaingen.runs import TRIALS, Job, Outcome, changed_files, config_of, stored_json
from domaingen.selection import choose

SECONDS_PER_RUN = 1.0
COPIES_SHARE = 0.02  # copies of a picture share its features, so a full cache may seem to lack a few
UNDECIDED = {"val_acc": 50.0, "val_balanced_acc": 50.0, "test_acc": 50.0, "test_balanced_acc": 50.0}


def announce_time(commands: list[tuple[Flags, Dataset]], on_gpu: bool) -> None:
    """It rehearses each choice. A trial that has not run yet counts as a tie, which keeps the first candidate."""
    work = Work(on_gpu)
    for flags, dataset in commands:

        def rehearse(jobs: list[Job], dataset: Dataset = dataset) -> list[Outcome]:
            return [work.add(job, dataset) for job in jobs]

        try:
            with held_notes():
                work.add(Job(flags, choose(flags, dataset, rehearse, on_gpu)), dataset)
        except UserError:  # the command itself will say what is wrong
            continue
    if work.runs and work.has_auto:
        note(work.in_words())


class Work:
    """What is still to be done."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.has_auto = False
        self.runs: dict[str, float] = {}  # the GFLOP of each
        self.features: dict[tuple[str, ...], int] = defaultdict(int)  # images, by backbone, domain and view
        self.downloads: set[str] = set()
        self.stored: dict[str, dict[str, Outcome]] = {}

    def add(self, job: Job, dataset: Dataset) -> Outcome:
        options = resolve(job.flags, dataset)
        self.has_auto |= options.recipe == "auto"
        key = config_key(config_of(options, dataset.name))
        done = self.finished(options, job.is_trial)
        if key in done:
            return done[key]
        backbone = find_backbone(options.backbone)
        sources = dataset.sources_of(options)
        domains = [name for name in dataset.domains if name in (*sources, options.target)]
        sizes = {name: len(dataset.domains[name].sample(options.max_images).classes) for name in domains}
        self.runs[key] = 0.0
        if options.frozen:
            has_retaken = uses_other_cameras(options)
            for name, size in sizes.items():
                retaken = min(size, RETAKEN_IMAGES // len(sources)) if has_retaken and name in sources else 0
                for is_retaken, wanted in ((False, size), (True, size if options.fold else retaken)):
                    missing = wanted - cached_count(options, dataset, name, is_retaken)
                    if missing < COPIES_SHARE * wanted:
                        continue
                    place = (backbone.name, dataset.name, name, f"{options.pad} {is_retaken}")
                    self.features[place] = max(self.features[place], missing)
                    if wanted and options.weights in NAMED_WEIGHTS:
                        self.downloads.add(backbone.name)
        elif issubclass(find_method(options.method), Method):
            steps = options.steps or (options.epochs or 1) * ceil(max(sizes.values()) / options.batch_size)
            passes = 3 * steps * options.batch_size * len(sources) + sum(sizes.values())
            self.runs[key] = passes * backbone.gflop * (options.image_size / backbone.image_size) ** 2
        return Outcome(result=UNDECIDED)

    def finished(self, options: Options, are_trials: bool) -> dict[str, Outcome]:
        folder = options.out / TRIALS if are_trials else options.out
        if str(folder) not in self.stored:
            self.stored[str(folder)] = {}
            for path in () if options.rerun else folder.glob("*/result.json"):
                result = stored_json(path)
                if result.get("method") in METHODS and (
                    options.reuse or not changed_files(path.parent, result["method"])
                ):
                    self.stored[str(folder)][config_key(result["config"])] = Outcome(str(path.parent), result=result)
        return self.stored[str(folder)]

    def in_words(self) -> str:
        gflop = sum(self.runs.values())
        gflop += sum(images * find_backbone(name).gflop for (name, *_), images in self.features.items())
        minutes = ceil((gflop / gflops(self.on_gpu) + SECONDS_PER_RUN * len(self.runs)) / 60)
        text = f"This should take about {minutes} min: up to {len(self.runs)} trial(s) and run(s)"
        if sum(self.features.values()):
            text += f", and the features of {sum(self.features.values()):,} images, which are computed once"
        downloads = [
            f" On first use, {name} downloads {find_backbone(name).download}." for name in sorted(self.downloads)
        ]
        return f"{text}.{''.join(downloads)}"


def config_key(config: Flags) -> str:
    """It leaves out the two settings that are settled only when a run starts."""
    return json.dumps({name: config[name] for name in config.keys() - {"precision", "balance"}}, sort_keys=True)
