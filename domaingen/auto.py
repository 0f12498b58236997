"""--recipe auto: short DeepAll runs on the sources choose the network and its augmentation.

Validation shows whether a candidate can tell the classes apart. Those that can are ranked on held-out sources.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from domaingen.data.domains import Dataset
from domaingen.data.images import sample_sizes
from domaingen.errors import UserError, note_once
from domaingen.hardware import gflops
from domaingen.method import Method, find_method
from domaingen.networks.backbones import find_backbone
from domaingen.options import NAMED_WEIGHTS, NO_TARGET, Flags, Options
from domaingen.presets import IMAGE_TEXT, SMALL_SIDE, backbone_of, on_preset, refuse_impossible, spelled_flags
from domaingen.runs import Choice
from domaingen.trials import RunMany, Trial, Trials, as_rows, best_of

JUDGE = "deepall"  # all methods share its choice
MAX_VALIDATION_GAP = 10.0  # a candidate that is further behind the best is dropped
TIE = 1.0  # within this many points, the earlier candidate wins
GOOD_ENOUGH = 98.0  # the search stops when a candidate reaches this accuracy
NEEDS_DETAIL = 95.0  # larger images are tried only while validation is below this

FROZEN_TRIAL: Flags = {"max_images": 200}
TUNED_TRIAL: Flags = {"max_images": 1000, "steps": 200}
SCRATCH_TRIAL: Flags = {"max_images": 5000, "steps": 250}
SCRATCH_EPOCHS = 30
SCRATCH_STEPS = (600, 2500)
KEEP_COLOUR: Flags = {"random_conv": 0.0, "amplitude_mix": 0.0, "augment": False}


class Candidate(NamedTuple):
    about: str
    flags: Flags
    trial_limits: Flags
    is_last_resort: bool = False


Round = list[Candidate]  # those that are tried together


def choose_candidate(flags: Flags, dataset: Dataset, run_many: RunMany, on_gpu: bool) -> Choice:
    shared = find_method(JUDGE).option_names()
    given = {name: value for name, value in flags.items() if name in shared and name not in ("search", "trials")}
    plan = Plan(spelled_flags(given | {"method": JUDGE, "recipe": "auto"}, dataset), dataset, on_gpu)
    rounds = plan.rounds() or [[Candidate("your flags", {}, {})]]
    plan.announce(rounds)

    trial_flags = {name: value for name, value in plan.given.items() if name != "epochs"}
    if not plan.options({}).val_fraction:  # the final run may do without validation, but the trials cannot
        trial_flags["val_fraction"] = Options.val_fraction
    trials = Trials(trial_flags, dataset, run_many, may_score_on_training=True)
    tried: list[Candidate] = []
    validated: list[Trial] = []
    for candidates in rounds:
        if candidates[0].is_last_resort and top_score(validated) >= NEEDS_DETAIL:
            break
        latest = trials.on_validation([plan.trial_flags(candidate) for candidate in candidates])
        tried += candidates
        validated += latest
        if top_score(latest) >= GOOD_ENOUGH and top_score(rank(trials, validated)) >= GOOD_ENOUGH:
            break
    ranked = rank(trials, validated)
    best = best_of(ranked, TIE)

    def candidate_of(trial: Trial) -> Candidate:
        return tried[[other.point for other in validated].index(trial.point)]

    all_trials = validated if ranked is validated else validated + ranked
    lines = [f"auto chose {candidate_of(best).about}, the first within {TIE:g} point of the best on {best.scored_on}:"]
    for trial in all_trials:
        outcome = f"failed: {trial.error}" if trial.error else f"{trial.score:.1f}% on {trial.scored_on}"
        lines.append(f"  {candidate_of(trial).about}: {outcome}")
    method = find_method(flags["method"])
    chosen = plan.final_flags(candidate_of(best))
    chosen = {name: value for name, value in chosen.items() if name in method.option_names()}
    if issubclass(method, Method) and method.pooled and "batch_size" in chosen:
        chosen["batch_size"] *= len(trials.sources)
    return Choice(chosen, ["\n".join(lines)], as_rows(all_trials, best), 0, best.temperature_ratio or 1.0)


def top_score(trials: list[Trial]) -> float:
    return max((trial.score for trial in trials), default=0.0)


def rank(trials: Trials, validated: list[Trial]) -> list[Trial]:
    """Scores the candidates that validate well on held-out sources. With one source, validation is all there is."""
    floor = top_score(validated) - MAX_VALIDATION_GAP
    points = [trial.point for trial in validated if not trial.error and trial.score >= floor]
    return trials.on_held_out_sources(points) or validated


def from_scratch(shapes_vary: bool, side: int) -> list[Round]:
    """From the most invariant to the least."""
    plain = KEEP_COLOUR | {"backbone": "plain_cnn"}
    small = {
        "a small CNN that sees shape alone": {"backbone": "modern_cnn"},
        "a small CNN that sees colour and polarity": KEEP_COLOUR | {"backbone": "colour_cnn"},
        "a small CNN that sees brightness too": plain,
        "a small CNN that sees position too": KEEP_COLOUR | {"backbone": "cnn", "shift_scale": 0.0},
    }
    if shapes_vary:
        small["a small CNN that sees the aspect ratio too"] = plain | {"pad": True}
    rounds = [[Candidate(about, flags, SCRATCH_TRIAL) for about, flags in small.items()]]
    for size, batch_size in ((64, 8), (128, 4), (256, 2)):
        if side > 0.6 * size:  # zooming would blur the detail that these are for
            flags = plain | {"image_size": min(side, size), "batch_size": batch_size, "shift_scale": 0.0}
            rounds.append([Candidate(f"a small CNN at {min(side, size)} pixels", flags, SCRATCH_TRIAL, True)])
    return rounds


def pretrained(name: str, shapes_vary: bool, fine_tune: bool) -> list[Round]:
    is_anchored = find_backbone(name).text_embeddings is not None
    frozen = {"backbone": name, "anchored": is_anchored, "frozen": True}
    views = {f"frozen {name}": frozen}
    if shapes_vary:
        views[f"frozen {name}, keeping the aspect ratio"] = frozen | {"pad": True}
    rounds = []
    for about, flags in views.items():
        rounds.append([Candidate(about, flags, FROZEN_TRIAL)])
        if is_anchored:
            rounds[-1].append(Candidate(f"{about}, with a faster head", flags | {"lr": 1e-3}, FROZEN_TRIAL))
    if fine_tune:
        tuned = frozen | {"frozen": False}
        unchanged = tuned | KEEP_COLOUR | {"pad": shapes_vary}
        with_changes = Candidate(f"fine-tuned {name}, with flips and colour changes", tuned, TUNED_TRIAL)
        rounds.append([with_changes, Candidate(f"fine-tuned {name}, on unchanged images", unchanged, TUNED_TRIAL)])
    return rounds


class Plan:
    """The candidates that the user's flags allow, and what each would cost."""

    def __init__(self, given: Flags, dataset: Dataset, on_gpu: bool) -> None:
        self.given = given
        self.dataset = dataset
        self.on_gpu = on_gpu
        self.sources = dataset.sources_of(Options(target=given["target"], sources=given["sources"]))
        self.side = dataset.side_of(self.sources)

    def options(self, flags: Flags) -> Options:
        """The user's flags bind every candidate."""
        return on_preset(flags | self.given, self.dataset.benchmark, self.side)

    def rounds(self) -> list[Round]:
        ratios = [width / height for width, height in sample_sizes(self.dataset.paths_of(self.sources))] or [1]
        shapes_vary = bool(np.quantile(ratios, 0.9) > 1.1 * np.quantile(ratios, 0.1))
        name = self.given.get("backbone", IMAGE_TEXT)
        if self.given.get("weights", "pretrained") not in ("pretrained", "none"):
            name = backbone_of(self.given | {"frozen": True}, self.dataset.benchmark, self.side)
        small = self.allowed(from_scratch(shapes_vary, self.side), is_pretrained=False)
        large = self.allowed(pretrained(name, shapes_vary, fine_tune=self.on_gpu), is_pretrained=True)
        if not (small or large):
            large = self.allowed(pretrained(name, shapes_vary, fine_tune=True), is_pretrained=True)
        if self.side <= SMALL_SIDE and len(self.sources) > 1:  # a held-out source may show that a cheap network will do
            return small[:1] + large + small[1:]
        return large + small

    def allowed(self, rounds: list[Round], is_pretrained: bool) -> list[Round]:
        seen = []
        kept: list[Round] = []
        for candidates in rounds:
            kept.append([])
            for candidate in candidates:
                options = self.options(candidate.flags)
                try:
                    refuse_impossible(options, self.dataset.benchmark)
                except UserError:
                    continue
                is_as_meant = options.frozen == candidate.flags.get("frozen", False)
                if is_as_meant and (options.weights != "none") == is_pretrained and options not in seen:
                    seen.append(options)
                    kept[-1].append(self.without_given_flags(candidate))
        return [candidates for candidates in kept if candidates]

    def without_given_flags(self, candidate: Candidate) -> Candidate:
        free = {name: value for name, value in candidate.flags.items() if name not in self.given}
        if all(self.given.get(name, value) == value for name, value in candidate.flags.items()):
            return candidate._replace(flags=free)
        settings = ", ".join(f"{name} {value}" for name, value in free.items())
        return candidate._replace(flags=free, about=f"your flags and {settings}" if settings else "your flags")

    def trial_flags(self, candidate: Candidate) -> Flags:
        limits = {name: min(most, self.given.get(name) or most) for name, most in candidate.trial_limits.items()}
        return candidate.flags | limits

    def final_flags(self, candidate: Candidate) -> Flags:
        options = self.options(candidate.flags)
        length_is_set = "steps" in self.given or "epochs" in self.given or "quick" in self.dataset.benchmark.traits
        if options.weights != "none" or length_is_set:
            return candidate.flags
        steps = SCRATCH_EPOCHS * ceil(max(self.sizes(options, self.sources)) / options.batch_size)
        return candidate.flags | {"steps": int(np.clip(steps, *SCRATCH_STEPS))}

    def sizes(self, options: Options, domains: list[str]) -> list[int]:
        return [len(self.dataset.domains[name].sample(options.max_images).classes) for name in domains]

    def cost(self, options: Options) -> str:
        domains = self.sources if options.target == NO_TARGET else [*self.sources, options.target]
        backbone = find_backbone(options.backbone)
        images = sum(self.sizes(options, domains))
        if options.frozen:
            work = f"features of {images:,} images, computed once"
            passes = images
        elif options.steps:
            work = f"{options.steps:,} steps"
            passes = 4 * options.steps * options.batch_size * len(self.sources)
        else:
            work = f"{options.epochs} epochs"
            passes = 4 * images * (options.epochs or 1)
        gflop = passes * backbone.gflop * (options.image_size / backbone.image_size) ** 2
        if gflop:
            work += f", about {ceil(gflop / gflops(self.on_gpu) / 60)} min"
        if backbone.download and options.weights in NAMED_WEIGHTS:
            work += f"; downloads {backbone.download}"
        return work

    def announce(self, rounds: list[Round]) -> None:
        lines = [
            f"auto, for target {self.given['target']}: short trials on {', '.join(self.sources)} try these in turn, "
            "until one is good enough. The run that follows would take:"
        ]
        for candidates in rounds:
            lines += [f"  {it.about}: {self.cost(self.options(self.final_flags(it)))}" for it in candidates]
        note_once("\n".join(lines))
