"""What speed.py measures against, in stock PyTorch and scikit-learn. Each job prints one line of JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def peak() -> dict[str, Any]:
    """The best rate of a large matrix product, at the precision that training chooses here."""
    from domaingen.hardware import has_bf16, synchronize

    side, dtype = 8192 if DEVICE.type == "cuda" else 2048, torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    a, times = torch.randn(side, side, device=DEVICE, dtype=dtype), []
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(a, a)
        synchronize(DEVICE)
        times.append(time.perf_counter() - start)
    return {"device": DEVICE.type, "dtype": str(dtype), "gflops": 2 * side**3 / min(times) / 1e9}


def flops(checkpoint: str) -> dict[str, float]:
    """GFLOP of F and T for one image, counting convolutions as direct ones."""
    from torch.utils.flop_counter import FlopCounterMode

    from checkpoints import load_network

    network = load_network(Path(checkpoint)).to("meta")
    network.bf16 = False
    with FlopCounterMode(display=False) as counter:
        logits = network(torch.empty(1, *network.spec.input_shape, device="meta"))
        forward = counter.get_total_flops()
        logits.sum().backward()
    return {"forward": forward / 1e9, "training": counter.get_total_flops() / 1e9}


def predict(backbone: str, folder: str) -> dict[str, int]:
    """The usual loop over an ImageFolder. The weights are random, which takes the same time."""
    from torch import nn
    from torchvision import datasets, models, transforms

    size = 32 if backbone == "cnn" else 224
    prepare = transforms.Compose(
        [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    )
    if backbone == "cnn":
        layers = [nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1600, 256), nn.ReLU(), nn.Linear(256, 10))
    else:
        network = models.get_model(backbone)
    network.to(DEVICE).eval()
    with torch.no_grad():
        batches = DataLoader(datasets.ImageFolder(folder, prepare), 64)
        return {"images": sum(len(network(x.to(DEVICE)).softmax(1).max(1).indices.tolist()) for x, _ in batches)}


def boosting(stages: str, *folders: str) -> dict[str, float]:
    """AdaBoost's first stages, with our trees and with the stock ones."""
    import numpy as np
    from sklearn.ensemble import AdaBoostClassifier
    from sklearn.tree import DecisionTreeClassifier
    from torchvision.datasets import ImageFolder

    from domaingen.training.trees import PixelTree

    images, y = zip(*(pair for folder in folders for pair in ImageFolder(folder, np.ravel)), strict=True)
    x, seconds = np.stack(images), {}
    for name, tree, rows in (("seconds", PixelTree, x), ("against", DecisionTreeClassifier, np.asfortranarray(x, "f"))):
        start = time.perf_counter()
        AdaBoostClassifier(tree(max_depth=10), n_estimators=int(stages), random_state=0).fit(rows, y)
        seconds[name] = (time.perf_counter() - start) / int(stages)
    return seconds


if __name__ == "__main__":
    jobs: dict[str, Any] = {"peak": peak, "flops": flops, "predict": predict, "boosting": boosting}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
