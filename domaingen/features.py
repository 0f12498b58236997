"""A backbone's output for each image, computed once and cached, so that the layers above it train in seconds."""

import hashlib
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from domaingen.cli import INSTALLED
from domaingen.data.batches import Pool
from domaingen.data.camera import RETAKEN
from domaingen.data.domains import Dataset
from domaingen.data.splits import Split
from domaingen.errors import progress_bar
from domaingen.fingerprint import cache_key
from domaingen.hardware import inference_batch_size
from domaingen.networks.network import Network
from domaingen.options import Options
from domaingen.storage import DAMAGED_ARRAYS, atomic_write, digest, exclusive

FLUSH_SECONDS = 20  # the most work that a stop can lose

_hashes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def hash_of(backbone: nn.Module) -> str:
    """The hash of a backbone's weights before any training. Frozen runs share their backbone, so it is read once."""
    if backbone not in _hashes:
        weights = hashlib.sha256()
        for value in backbone.state_dict().values():
            weights.update(value.cpu().contiguous().numpy())
        _hashes[backbone] = weights.hexdigest()[:16]
    return _hashes[backbone]


class FeatureCache:
    """Turns a split of images into the same split of features. The backbone must not change meanwhile.

    Features are kept by picture, so samples, seeds, methods and a grown domain all reuse them.
    """

    def __init__(self, network: Network, options: Options, dataset: Dataset, device: torch.device) -> None:
        self.network = network
        self.options = options
        self.dataset = dataset
        self.device = device

    def __call__(self, split: Split) -> Split:
        wanted = [split.hashes[row] for row in split.rows]
        folder = self.folder_of(split.domain)
        with exclusive(folder):
            known = read_features(folder)
            missing = {picture: row for picture, row in zip(wanted, split.rows, strict=True) if picture not in known}
            if missing:
                rows = np.array(list(missing.values()))
                self.compute(replace(split, rows=rows, labels=rows), folder)
                known = read_features(folder)
        features = np.array([known[picture] for picture in wanted], np.float32).reshape(-1, self.network.backbone_dim)
        return Split(split.domain, features, np.arange(len(split)), split.labels)

    def folder_of(self, domain: str) -> Path:
        network = self.network
        key = [
            hash_of(network.pretrained_layers),
            repr(network.pretrained_layers),  # a method may have added layers that have no weights
            cache_key(type(network).__module__),
            network.precision,
        ]
        return domain_folder(self.options, self.dataset, domain) / digest(key)

    @torch.inference_mode()
    def compute(self, split: Split, folder: Path) -> None:
        network = self.network.whole_copy().for_inference()
        batches = Pool([split], self.device).in_order(inference_batch_size(self.device, network.image_size))
        saved = 0
        saved_at = time.monotonic()
        unsaved = []
        with progress_bar(total=len(split), desc=f"features of {split.domain}", unit="img", leave=False) as bar:
            for batch in batches:
                unsaved.append(network.backbone_output(batch.x).float().cpu())
                bar.update(len(batch.x))
                end = saved + sum(map(len, unsaved))
                if end == len(split) or time.monotonic() - saved_at > FLUSH_SECONDS:
                    pictures = [split.hashes[row] for row in split.rows[saved:end]]
                    with atomic_write(folder / f"{digest(pictures)}.npz") as file:
                        np.savez(file, pictures=pictures, features=torch.cat(unsaved).numpy())
                    saved = end
                    saved_at = time.monotonic()
                    unsaved = []


def domain_folder(options: Options, dataset: Dataset, domain: str) -> Path:
    """It has a subfolder for each set of weights and precision. A rotated set's domains share their pictures."""
    code = cache_key(
        "domaingen.models" if INSTALLED else "models", "features.py", "data/camera.py", "data/synthetic.py"
    )
    key = [code, options.backbone, asdict(dataset.benchmark.preprocessing(options)), dataset.name, domain]
    return options.cache_dir / f"features-{digest(key)}"


def cached_count(options: Options, dataset: Dataset, domain: str, are_retaken: bool) -> int:
    """Roughly how many of a domain's images have their features. It loads no network."""
    pictures = set()
    for path in domain_folder(options, dataset, domain).glob("*/*.npz"):
        with suppress(*DAMAGED_ARRAYS), path.open("rb") as file, np.load(file) as part:
            pictures.update(part["pictures"].tolist())
    return sum(picture.endswith(RETAKEN) == are_retaken for picture in pictures)


def read_features(folder: Path) -> dict[str, np.ndarray]:
    known: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as part:
                known.update(zip(part["pictures"].tolist(), part["features"], strict=True))
        except DAMAGED_ARRAYS:
            path.unlink()
    return known
