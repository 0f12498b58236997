"""What the training loop asks of a method, and the pieces that methods share."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from domaingen.data.batches import Batch, Sources
from domaingen.data.domains import Benchmark, Dataset
from domaingen.data.splits import SourceData
from domaingen.errors import UserError
from domaingen.networks.network import Network, Problem
from domaingen.options import ABOUT, ANY, NEURAL, Flags, Options, Range, Setting, Space, refuse_taken_names

WARMUP_LOSS_SCALE = 0.01

Presets = Sequence[tuple[set[str], Options]]  # a run takes the first row all of whose traits it has
Metrics = dict[str, Tensor]  # scalars that stay on the device; the loop averages them
Groups = list[dict[str, Any]]  # the parameter groups of one optimizer

METHODS: dict[str, type["Algorithm"]] = {}  # every subclass that has a name of its own


class Algorithm:
    """What every method, neural or not, says about itself.

    The named classes that a method inherits from are its baselines: it has their network, budget and presets.
    """

    name: ClassVar[str]
    title: ClassVar[str]  # its name in print; the default is its class's
    scopes: ClassVar[tuple[str, ...]] = ANY
    uses: ClassVar[tuple[str, ...]] = ()  # its options, beside those of its scopes
    presets: ClassVar[Presets] = ((set(), Options()),)
    recipe_for_own_images: ClassVar[str] = "paper"

    def __init_subclass__(cls) -> None:
        refuse_taken_names(list(cls.own_settings()))
        if "name" in vars(cls):
            METHODS[cls.name] = cls
            cls.title = vars(cls).get("title", cls.__name__)

    @classmethod
    def baselines(cls) -> list[str]:
        """Their names, from the plainest."""
        return [vars(parent)["name"] for parent in reversed(cls.__mro__[1:]) if "name" in vars(parent)]

    @classmethod
    def own_settings(cls) -> dict[str, Setting[Any]]:
        attributes = {name: value for parent in reversed(cls.__mro__) for name, value in vars(parent).items()}
        return {name: value for name, value in attributes.items() if isinstance(value, Setting)}

    @classmethod
    def option_names(cls) -> list[str]:
        shared = [name for name, about in ABOUT.items() if name in cls.uses or about["scope"][0] in cls.scopes]
        return [*shared, *cls.own_settings()]

    @classmethod
    def defaults(cls) -> Options:
        return Options(cls.name, {name: setting.default for name, setting in cls.own_settings().items()})

    @classmethod
    def papers_backbone(cls, benchmark: Benchmark, images_are_small: bool) -> str:
        return Options.backbone

    @classmethod
    def adapt(cls, preset: Options, traits: set[str], flags: Flags) -> Options:
        """What this method changes in the preset of any recipe."""
        return preset

    @classmethod
    def compares_domains(cls, options: Options) -> bool:
        return False

    @classmethod
    def refuse(cls, dataset: Dataset, options: Options) -> None:
        """Raises for a run that cannot be done. It is asked before any image is decoded, and before any trial."""
        if cls.compares_domains(options) and len(dataset.sources_of(options)) < 2:
            raise UserError(
                f"{cls.name} compares domains, so it needs two sources beside the target, and there is one. "
                "Add a domain, or use train_baselines.py --method deepall."
            )


def find_method(name: str) -> type[Algorithm]:
    if name not in METHODS:
        raise UserError(f"there is no method '{name}'. Choose from: {', '.join(METHODS)}")
    return METHODS[name]


def settings_of(options: Options) -> dict[str, Any]:
    """The options that can change this method's result, as values that JSON holds."""
    names = [name for name in find_method(options.method).option_names() if name in ABOUT and ABOUT[name]["hashed"]]
    values = {name: getattr(options, name) for name in names} | options.own
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


class Log:
    """`log(name, value)` returns `value`, and adds it to the step's metric of that name."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}

    def __call__(self, name: str, value: Tensor) -> Tensor:
        if name in self.metrics:
            self.metrics[name] = self.metrics[name] + value.detach()
        else:
            self.metrics[name] = value.detach()
        return value


class Method(Algorithm, nn.Module):
    """A neural method: a network, any other heads, and their optimizers. A subclass writes `step`."""

    scopes = (*ANY, *NEURAL)
    pooled: ClassVar[bool] = False  # whether `batch_size` counts all sources together or each one
    starts_from: ClassVar[str] = ""  # a method whose finished run gives this one its encoder
    # --search draws from `ranges`. A paper that searched a grid gives its `stages`, each of which keeps its best point.
    ranges: ClassVar[Space] = {"lr": Range(0.3, 3, relative=True), "weight_decay": Range(1e-6, 1e-2)}
    domainbed_ranges: ClassVar[Space] = {}  # what --recipe domainbed draws instead, of the method's own settings
    stages: ClassVar[Sequence[list[Flags]]] = ()

    def __init__(self, options: Options, problem: Problem) -> None:
        super().__init__()
        self.options = options
        self.problem = problem
        self.k = len(problem.domain_sizes)  # the number of sources
        self.network = self.build_network(problem)
        self.network.precision = options.precision
        self.network.freeze_bn = options.freeze_bn
        self.network.dropout = options.feature_dropout
        self.log = Log()
        self.optimizers: dict[str, Optimizer] = {}
        self.decay_at = options.decay_at
        self.loss_scale = 1.0
        self.steps_done = 0  # the loop keeps it, also across a resume

    def build_network(self, problem: Problem) -> Network:
        raise NotImplementedError

    def parameter_groups(self) -> dict[str, Groups]:
        """The groups of each optimizer. The first group of `main` has the rate that is logged."""
        return {"main": [group(self.parameters(), self.options.lr)]}

    def step(self, sources: Sources) -> None:
        """One update. On a GPU it is fastest if it reads no value back."""
        raise NotImplementedError

    @staticmethod
    def measure(network: Network, data: SourceData, device: torch.device) -> dict[str, Any]:
        """What the method adds to result.json."""
        return {}

    def draw(self, sources: Sources) -> Batch:
        return sources.pooled() if self.pooled else sources.from_each(range(self.k))

    def class_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Eq. 1 of both papers."""
        loss = self.log("loss_cls", cross_entropy(logits, y, label_smoothing=self.options.label_smoothing))
        self.log("batch_acc", accuracy(logits, y))
        return loss

    def descend(self, loss: Tensor, optimizer: str = "main") -> None:
        if not loss.requires_grad:  # a loss for the backbone alone, while the head trains on its cached output
            return
        self.scaler.scale(loss * self.loss_scale).backward()
        self.scaler.step(self.optimizers[optimizer])
        self.scaler.update()
        self.optimizers[optimizer].zero_grad()

    # The training loop calls the rest.

    def update(self, sources: Sources) -> Metrics:
        self.log.metrics = {}
        self.step(sources)
        return self.log.metrics

    def prepare(self, device: torch.device) -> None:
        if self.network.frozen and not isinstance(self.network.backbone, nn.Identity):
            raise UserError(f"{self.name} changes the backbone, which --frozen never runs in training: add --no-frozen")
        self.to(device)
        self.network.place(device)
        # In fp16 small gradients would vanish. The scale is linear, so a reversed gradient is scaled like any other.
        self.scaler = torch.GradScaler(device.type, enabled=self.options.precision == "fp16")
        for name, groups in self.parameter_groups().items():
            self.optimizers[name] = self._optimizer([part for whole in groups for part in self._split(whole)])

    def _optimizer(self, groups: Groups) -> Optimizer:
        weight_decay = self.options.weight_decay
        if self.options.optimizer == "adam":
            return torch.optim.Adam(groups, weight_decay=weight_decay, fused=True)
        optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=weight_decay, fused=True)
        if self.scaler.is_enabled():  # a first step that overflows would leave fused SGD's momentum unset
            for part in groups:
                for parameter in part["params"]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _split(self, whole: dict[str, Any]) -> Groups:
        """Gives the backbone a group of its own, if it has its own rate or starts later than the head."""
        ratio = self.options.backbone_lr_ratio
        if ratio == 1 and not self.options.head_steps:
            return [whole]
        in_backbone = set(self.network.backbone.parameters())
        above = group((parameter for parameter in whole["params"] if parameter not in in_backbone), whole["lr"])
        below = group((parameter for parameter in whole["params"] if parameter in in_backbone), whole["lr"] * ratio)
        return [whole | part for part in (above, below) if part["params"]]

    def anneal(self, progress: float) -> float:
        """Sets the rates and the warm-up for this fraction of the run, and returns the main rate."""
        self.loss_scale = WARMUP_LOSS_SCALE if progress < self.options.warmup else 1.0
        decay = 10 ** sum(progress >= point for point in self.decay_at)
        for optimizer in self.optimizers.values():
            for parameters in optimizer.param_groups:
                parameters["lr"] = parameters["initial_lr"] / decay
        return float(self.optimizers["main"].param_groups[0]["lr"])


def group(parameters: Iterable[nn.Parameter], lr: float, **settings: float) -> dict[str, Any]:
    return {"params": list(parameters), "lr": lr, "initial_lr": lr, **settings}


def scale_gradient(z: Tensor, factor: float) -> Tensor:
    """Returns `z` as it is, and multiplies the gradient that flows back through it."""
    view = z.view_as(z)
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient * factor)
    return view


def reverse_gradient(z: Tensor, factor: float = 1.0) -> Tensor:
    """The gradient reversal layer (Ganin et al., 2016): what lies below it ascends the loss that lies above."""
    return scale_gradient(z, -factor)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).mean(dtype=torch.float32) * 100
