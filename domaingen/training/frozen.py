"""A backbone's output for each image, computed once and cached, so that the layers above it train in seconds."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from domaingen.data.batches import Pool
from domaingen.data.splits import Split
from domaingen.hardware import inference_batch_size
from domaingen.networks.network import Network
from domaingen.storage import atomic_write, digest, exclusive


class BackboneCache:
    """Turns a split of images into the same split of features. The backbone must not change meanwhile."""

    def __init__(self, network: Network, device: torch.device, cache_dir: Path) -> None:
        self.network, self.device, self.cache_dir = network, device, cache_dir

    @cached_property
    def backbone_hash(self) -> str:
        spec, weights = self.network.spec, hashlib.sha256()
        for value in self.network.backbone.state_dict().values():
            weights.update(value.cpu().numpy().tobytes())
        return digest([spec.backbone, spec.image_size, spec.mean, spec.std, self.network.bf16, weights.hexdigest()])

    def __call__(self, split: Split) -> Split:
        folder = self.cache_dir / f"features-{digest([self.backbone_hash, split.content])}"
        with exclusive(folder):
            if not (path := folder / "features.npy").exists():
                features = self.compute(split)
                with atomic_write(path) as file:
                    np.save(file, features)
        return replace(split, pixels=np.load(path, mmap_mode="r"))

    @torch.no_grad()
    def compute(self, split: Split) -> np.ndarray:
        """For the whole domain, whose other splits and seeds will want it too."""
        rows, parts = np.arange(len(split.pixels)), []
        pool = Pool([replace(split, rows=rows, labels=rows)], self.device)
        self.network.backbone.eval()
        with tqdm(total=len(rows), desc=f"features of {split.domain}", unit="img", leave=False, delay=1) as bar:
            for batch in pool.in_order(inference_batch_size(self.device, self.network.spec.image_size)):
                parts.append(self.network.backbone_output(batch.x).float().cpu())
                bar.update(len(batch.x))
        return torch.cat(parts).numpy()
