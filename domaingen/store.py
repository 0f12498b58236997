"""Where a run's weights go. A frozen backbone is stored once: in best.pt, or for a whole sweep in `backbones`."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from domaingen.features import hash_of
from domaingen.networks.network import Network
from domaingen.networks.saving import (
    Weights,
    of_backbone,
    read_checkpoint,
    read_if_sound,
    save_checkpoint,
    write_checkpoint,
)
from domaingen.runs import Run
from domaingen.storage import exclusive, slug, stamp


class Store:
    def __init__(self, run: Run, network: Network) -> None:
        self.run, self.network = run, network

    def save(self, name: str, weights: Weights, **extra: Any) -> None:
        """Of a frozen network, `weights` may leave out the backbone."""
        run, network = self.run, self.network
        if run.options.frozen and run.role == "sweep":
            weights, extra["backbone_file"] = of_backbone(weights, inside=False), self.shared_file
        elif run.options.frozen and run.role != "trial" and name == "best.pt":
            weights = weights | of_backbone(network.state_dict())
        elif run.options.frozen:
            extra["backbone_file"] = "best.pt"
        save_checkpoint(run.folder / name, network, weights, **extra)

    @cached_property
    def shared_file(self) -> str:
        """Relative to the run's folder."""
        name = f"{slug(self.network.kind.name)}-{hash_of(self.network.backbone)}.pt"
        with exclusive(folder := self.run.folder.parent / "backbones"):
            if not is_sound(folder / name, *stamp(folder / name)):
                write_checkpoint(folder / name, {"weights": of_backbone(self.network.state_dict())})
        return f"../{folder.name}/{name}"


@cache
def is_sound(path: Path, *version: object) -> bool:
    return bool(read_if_sound(path, whole=False))


def has_its_checkpoint(run: Run) -> bool:
    """A single command that finds a sweep's run also makes its checkpoint self-contained."""
    path = run.folder / "best.pt"
    if not (content := read_if_sound(path, whole=False)):
        return False
    if "backbone_file" not in content or run.role == "trial":
        return True
    shared = Path(os.path.normpath(run.folder / content["backbone_file"]))
    if not is_sound(shared, *stamp(shared)):
        return False
    if run.role != "sweep":
        write_checkpoint(path, read_checkpoint(path))
    return True
