"""--recipe auto: short DeepAll runs on the sources choose the network and its augmentation.

Each candidate is scored on held-out sources or, with one source, by cross-validation with another camera's images.
The candidates have an order of preference, and a later one wins only if it is better by more than the noise.
"""

from math import ceil, hypot
from typing import NamedTuple

import numpy as np

from domaingen.data.domains import Dataset
from domaingen.data.images import sample_sizes
from domaingen.errors import UserError
from domaingen.method import Method, find_method
from domaingen.networks.backbones import find_backbone
from domaingen.options import Flags, Options
from domaingen.presets import IMAGE_TEXT, SMALL_SIDE, TWO_BACKBONES, backbone_of, on_preset, refuse_impossible
from domaingen.runs import Choice
from domaingen.trials import HELD_OUT, RunMany, Trial, Trials, as_rows

JUDGE = "deepall"  # all methods share its choice
NOISE = 2.0  # standard errors of a difference
SCREENING_FOLDS = 2
GOOD_ENOUGH = 98.0  # the search stops when a candidate reaches this accuracy

FROZEN_TRIAL: Flags = {"max_images": 200}
TUNED_TRIAL: Flags = {"max_images": 1000, "steps": 200}
SCRATCH_TRIAL: Flags = {"max_images": 5000}
SCRATCH_EPOCHS = 30
SCRATCH_STEPS = (600, 2500)
TRIAL_EPOCHS = 10
TRIAL_STEPS = (100, 250)
KEEP_COLOUR: Flags = {"random_conv": 0.0, "amplitude_mix": 0.0, "augment": False}


class Candidate(NamedTuple):
    name: str
    flags: Flags
    trial_limits: Flags
    is_variant: bool = False  # of the small CNNs; it is tried only while they keep up, or nothing works


Round = list[Candidate]  # those that are tried together


def choose_candidate(flags: Flags, dataset: Dataset, run_many: RunMany, on_gpu: bool) -> Choice:
    given = {name: value for name, value in flags.items() if name not in ("search", "trials")}
    given |= {"method": JUDGE, "recipe": "auto"}
    trials = Trials({name: value for name, value in given.items() if name != "epochs"}, dataset, run_many)
    plan = Plan(trials, on_gpu, length_is_given="steps" in flags or "epochs" in flags)
    folds = trials.held_out_sources() or trials.cross_validation()

    chance = 100 / len({name for source in trials.sources for name in dataset.domains[source].classes})

    scores: dict[str, Trial] = {}  # of the candidates that have had every fold
    dropped: dict[str, Trial] = {}  # and of those that could not win
    for candidates in plan.in_turn:
        leader = winner(plan.preferred, scores)
        if leader:
            leading = scores[leader.name]
            if leading.score >= GOOD_ENOUGH:
                break
            has_found_the_cue = leading.score > chance + (100 - chance) / 4
            small_cnns_keep_up = any(scores[it.name].score >= leading.score for it in plan.small if it.name in scores)
            if candidates[0].is_variant and has_found_the_cue and not small_cnns_keep_up:
                continue
            # Most candidates show on a fold or two that they cannot win, and are spared the others.
            for count in range(1, min(len(folds), SCREENING_FOLDS + 1)):
                left = [candidate for candidate in candidates if candidate.name not in dropped]
                to_beat, *so_far = trials.run([plan.trial_flags(it) for it in (leader, *left)], folds[:count])
                # These folds may be the leader's easiest, so beating its mean counts too.
                needed = min(to_beat.score, leading.score) + NOISE * leading.standard_error
                for candidate, trial in zip(left, so_far, strict=True):
                    is_preferred = plan.preferred.index(candidate) < plan.preferred.index(leader)
                    if trial.error or not (is_preferred or trial.score > needed):
                        scored_on = f"{count} of {len(folds)} folds, against {to_beat.score:.1f}%"
                        dropped[candidate.name] = trial._replace(scored_on=scored_on)
        contenders = [candidate for candidate in candidates if candidate.name not in dropped]
        tried = trials.run([plan.trial_flags(candidate) for candidate in contenders], folds)
        scores |= {candidate.name: trial for candidate, trial in zip(contenders, tried, strict=True)}

    chosen = winner(plan.preferred, scores)
    if not chosen:
        raise UserError(f"every trial failed. The first: {next(iter(scores.values())).error}")
    best = scores[chosen.name]
    lines = [f"auto chose {chosen.name}, which no later candidate beat by more than the noise:"]
    for name, trial in (scores | dropped).items():
        if trial.error:
            lines.append(f"  {name}: failed: {trial.error}")
        else:
            lines.append(f"  {name}: {trial.score:.1f}% ± {trial.standard_error:.1f} on {trial.scored_on}")

    method = find_method(flags["method"])
    final = {name: value for name, value in plan.final_flags(chosen).items() if name in method.option_names()}
    if issubclass(method, Method) and method.pooled and "batch_size" in final:
        final["batch_size"] *= len(trials.sources)
    return Choice(
        final,
        ["\n".join(lines)],
        as_rows([*scores.values(), *dropped.values()], best),
        candidate=chosen.name,
        held_out_acc=best.score if best.scored_on == HELD_OUT else None,
    )


def is_clearly_better(trial: Trial, other: Trial) -> bool:
    return trial.score - other.score > NOISE * hypot(trial.standard_error, other.standard_error)


def winner(preferred: list[Candidate], scores: dict[str, Trial]) -> Candidate | None:
    """The first candidate that no other beats by more than the noise."""
    finished = [candidate for candidate in preferred if candidate.name in scores and not scores[candidate.name].error]
    for candidate in finished:
        if not any(is_clearly_better(scores[other.name], scores[candidate.name]) for other in finished):
            return candidate
    return None


def pretrained(frozen: str, tuned: str | None, shapes_vary: bool) -> list[Round]:
    """These carry over to new domains best."""
    fitted = {"backbone": frozen, "frozen": True, "fit_head": True}
    for_any_camera = Candidate(f"frozen {frozen}, any camera", fitted | {"vary_camera": True}, FROZEN_TRIAL)
    rounds = [[Candidate(f"frozen {frozen}", fitted, FROZEN_TRIAL), for_any_camera]]
    if shapes_vary:
        rounds.append([Candidate(f"frozen {frozen}, padded", fitted | {"pad": True}, FROZEN_TRIAL)])
    if tuned:
        flags = {"backbone": tuned, "frozen": False, "anchored": find_backbone(tuned).text_embeddings is not None}
        unchanged = flags | KEEP_COLOUR | {"pad": shapes_vary}
        with_flips = Candidate(f"fine-tuned {tuned}", flags, TUNED_TRIAL)
        rounds.append([with_flips, Candidate(f"fine-tuned {tuned}, unchanged images", unchanged, TUNED_TRIAL)])
    return rounds


def from_scratch(shapes_vary: bool, side: int) -> list[Round]:
    """For cues that pretraining ignores. The first sees shape alone; the others see colour, and then position, too."""
    plain = KEEP_COLOUR | {"backbone": "plain_cnn", "pad": shapes_vary}
    positional = KEEP_COLOUR | {"backbone": "cnn", "shift_scale": 0.0, "vary_camera": True}
    rounds = [
        [
            Candidate("modern_cnn", {"backbone": "modern_cnn"}, SCRATCH_TRIAL),
            Candidate("plain_cnn", plain | {"vary_camera": True}, SCRATCH_TRIAL),
            Candidate("cnn", positional, SCRATCH_TRIAL),
        ],
        [Candidate("plain_cnn, one camera", plain, SCRATCH_TRIAL, is_variant=True)],
    ]
    for size, batch_size in ((64, 8), (128, 4)):
        if side > 0.6 * size:  # zooming would blur the detail that these are for
            flags = plain | {"image_size": min(side, size), "batch_size": batch_size, "shift_scale": 0.0}
            rounds.append([Candidate(f"plain_cnn at {min(side, size)} pixels", flags, SCRATCH_TRIAL, is_variant=True)])
    return rounds


class Plan:
    """The candidates that the user's flags allow: as they are preferred, and in the order in which they are tried."""

    def __init__(self, trials: Trials, on_gpu: bool, length_is_given: bool) -> None:
        self.given = trials.flags
        self.dataset = trials.dataset
        self.sources = trials.sources
        self.side = self.dataset.side_of(self.sources)
        self.keeps_length = length_is_given or "quick" in self.dataset.benchmark.traits

        ratios = [width / height for width, height in sample_sizes(self.dataset.paths_of(self.sources))] or [1]
        shapes_vary = bool(np.quantile(ratios, 0.9) > 1.1 * np.quantile(ratios, 0.1))
        named = self.given.get("backbone")
        if self.given.get("weights", "pretrained") not in ("pretrained", "none"):
            named = backbone_of(self.given | {"frozen": True}, self.dataset.benchmark, self.side)
        small = self.allowed(from_scratch(shapes_vary, self.side), is_pretrained=False)
        frozen_alone = self.allowed(pretrained(named or TWO_BACKBONES, None, shapes_vary), is_pretrained=True)
        large = frozen_alone
        if on_gpu or not (small or frozen_alone):
            with_tuning = pretrained(named or TWO_BACKBONES, named or IMAGE_TEXT, shapes_vary)
            large = self.allowed(with_tuning, is_pretrained=True)

        self.small = [candidate for candidates in small for candidate in candidates]
        self.in_turn = large + small or [[Candidate("your flags", {}, {})]]
        self.preferred = [candidate for candidates in self.in_turn for candidate in candidates]
        if large and self.side <= SMALL_SIDE and len(self.sources) > 1:
            # Held-out sources may show that a cheap network is good enough, which spares the features.
            self.in_turn = small[:2] + large + small[2:]

    def options(self, flags: Flags) -> Options:
        """The user's flags bind every candidate."""
        return on_preset(flags | self.given, self.dataset.benchmark, self.side)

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
        return candidate._replace(flags=free, name=f"your flags on the settings of {candidate.name}")

    def trial_flags(self, candidate: Candidate) -> Flags:
        limits = dict(candidate.trial_limits)
        if candidate in self.small:
            limits["steps"] = self.steps_for(candidate, TRIAL_EPOCHS, TRIAL_STEPS)
        return candidate.flags | {name: min(most, self.given.get(name) or most) for name, most in limits.items()}

    def final_flags(self, candidate: Candidate) -> Flags:
        if self.options(candidate.flags).weights != "none" or self.keeps_length:
            return candidate.flags
        return candidate.flags | {"steps": self.steps_for(candidate, SCRATCH_EPOCHS, SCRATCH_STEPS)}

    def steps_for(self, candidate: Candidate, epochs: int, limits: tuple[int, int]) -> int:
        options = self.options(candidate.flags)
        largest = max(len(self.dataset.domains[name].sample(options.max_images).classes) for name in self.sources)
        return int(np.clip(epochs * ceil(largest / options.batch_size), *limits))
