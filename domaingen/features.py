"""A backbone's output for each image, computed once and cached, so that the layers above it train in seconds."""

import hashlib
import time
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from domaingen.data.batches import Pool
from domaingen.data.splits import Split
from domaingen.errors import progress_bar
from domaingen.fingerprint import cache_key
from domaingen.hardware import inference_batch_size
from domaingen.networks.network import Network
from domaingen.storage import DAMAGED_ARRAYS, atomic_write, digest, exclusive

FLUSH_SECONDS = 20  # the most work that a stop can lose

_hashes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def hash_of(backbone: nn.Module) -> str:
    """Of a backbone that has not been trained. Frozen runs share theirs, so it is read once."""
    if backbone not in _hashes:
        weights = hashlib.sha256()
        for value in backbone.state_dict().values():
            weights.update(value.cpu().contiguous().numpy())
        _hashes[backbone] = weights.hexdigest()[:16]
    return _hashes[backbone]


class BackboneCache:
    """Turns a split of images into the same split of features. The backbone must not change meanwhile.

    Features are kept by picture, so samples, seeds, methods and a grown domain all reuse them.
    """

    def __init__(self, network: Network, dataset: str, device: torch.device, cache_dir: Path) -> None:
        self.network, self.dataset, self.device, self.cache_dir = network, dataset, device, cache_dir

    def __call__(self, split: Split) -> Split:
        network, wanted = self.network, [split.hashes[row] for row in split.rows]
        key = [
            hash_of(network.backbone),
            network.image_size,
            asdict(network.reading),
            network.precision,
            cache_key(type(network).__module__, "features.py", "data/synthetic.py"),
        ]
        folder = self.cache_dir / f"features-{digest([*key, self.dataset, split.domain])}"  # it may name an angle
        with exclusive(folder):
            known = self.read(folder)
            missing = {picture: row for picture, row in zip(wanted, split.rows, strict=True) if picture not in known}
            if missing:
                rows = np.array(list(missing.values()))
                self.compute(replace(split, rows=rows, labels=rows), folder)
                known = self.read(folder)
        features = np.array([known[picture] for picture in wanted], np.float32).reshape(-1, network.backbone_dim)
        return Split(split.domain, features, np.arange(len(split)), split.labels)

    @staticmethod
    def read(folder: Path) -> dict[str, np.ndarray]:
        known: dict[str, np.ndarray] = {}
        for path in sorted(folder.glob("*.npz")):
            try:
                with path.open("rb") as file, np.load(file) as part:
                    known.update(zip(part["pictures"].tolist(), part["features"], strict=True))
            except DAMAGED_ARRAYS:
                path.unlink()
        return known

    @torch.inference_mode()
    def compute(self, split: Split, folder: Path) -> None:
        network, done, parts, flushed_at = deepcopy(self.network).for_inference(), 0, [], time.monotonic()
        with progress_bar(total=len(split), desc=f"features of {split.domain}", unit="img", leave=False) as bar:
            for batch in Pool([split], self.device).in_order(inference_batch_size(self.device, network.image_size)):
                parts.append(network.backbone_output(batch.x).float().cpu())
                bar.update(len(batch.x))
                end = done + sum(map(len, parts))
                if end == len(split) or time.monotonic() - flushed_at > FLUSH_SECONDS:
                    pictures = [split.hashes[row] for row in split.rows[done:end]]
                    with atomic_write(folder / f"{digest(pictures)}.npz") as file:
                        np.savez(file, pictures=pictures, features=torch.cat(parts).numpy())
                    done, parts, flushed_at = end, [], time.monotonic()
