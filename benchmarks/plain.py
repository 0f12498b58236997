"""The strongest plain way to do each job, in stock PyTorch, timm and scikit-learn. Each prints one line of JSON.

One backbone pass, no read-backs, fused optimizers, channels-last, and autocast where the hardware has bf16.
Small images are tensors on the device before the clock starts.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, models, transforms

from benchmarks.released import DEVICE, SOURCES, endless, flat_digits, mlp, pacs_loaders, scale_gradient, small_cnn
from domaingen.hardware import has_bf16, synchronize

ON_GPU = DEVICE.type == "cuda"
autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, enabled=has_bf16(DEVICE))


def timed(work: Callable[[], None], repeats: int) -> dict[str, float]:
    work()
    synchronize(DEVICE)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(DEVICE)
    return {"seconds": (time.perf_counter() - start) / repeats}


def er_step(
    backbone: nn.Module, widths: tuple[int, ...], k: int, draw: Callable[[], tuple[Tensor, Tensor]], optimizer: Any
) -> Callable[[], None]:
    task = nn.Linear(widths[0], widths[-1])
    critic = mlp(*widths[:-1], k)
    own, rivals = (nn.ModuleList(mlp(*widths) for _ in range(k)) for _ in range(2))
    rest = nn.ModuleList([backbone.to(memory_format=torch.channels_last), task, critic, rivals]).to(DEVICE)
    for_own, for_rest = (optimizer(part.to(DEVICE).parameters(), fused=True) for part in (own, rest))

    def balanced_loss(logits: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(logits, y, 1 / one_hot(y, widths[-1]).sum(0).clamp(min=1))

    def descend(loss: Any, by: torch.optim.Optimizer) -> None:
        by.zero_grad()
        loss.backward()
        by.step()

    def step() -> None:
        x, y = draw()
        with autocast():
            z = backbone(x.to(memory_format=torch.channels_last)).float()
        zs = z.chunk(k)
        ys = y.chunk(k)
        d = torch.arange(len(y), device=DEVICE) * k // len(y)
        descend(sum(balanced_loss(own[i](zs[i].detach()), ys[i]) for i in range(k)) / k, for_own)
        loss = cross_entropy(task(z), y) + cross_entropy(critic(scale_gradient(z, -0.1)), d)
        for i in range(k):
            other_z, other_y = (torch.cat(parts[:i] + parts[i + 1 :]) for parts in (zs, ys))
            loss = loss + balanced_loss(rivals[i](scale_gradient(zs[i], -0.001)), ys[i]) / k
            loss = loss + balanced_loss(own[i](scale_gradient(other_z, 0.05)), other_y) / k
        descend(loss, for_rest)

    return step


def er_resnet(folder: str, name: str) -> dict[str, float]:
    streams = list(map(endless, pacs_loaders(Path(folder))))
    backbone = models.get_model(name)
    width = backbone.fc.in_features
    backbone.fc = nn.Identity()

    def draw() -> tuple[Tensor, Tensor]:
        columns = zip(*map(next, streams), strict=True)
        x, y = (torch.cat([part.to(DEVICE, non_blocking=True) for part in column]) for column in columns)
        return x, y

    optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=5e-4)
    return timed(er_step(backbone, (width, 1024, 256, 7), 3, draw, optimizer), 100 if ON_GPU else 1)


def er_cnn(folder: str) -> dict[str, float]:
    mnist = datasets.MNIST(folder)
    x = mnist.data[:5000, None].to(DEVICE) / 255
    y = mnist.targets[:5000].to(DEVICE)

    def draw() -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(x), (160,), device=DEVICE)
        return x[rows], y[rows]

    return timed(er_step(small_cnn(1, 1024), (256, 10), 5, draw, partial(torch.optim.Adam, lr=1e-4)), 200)


def disent(folder: str) -> dict[str, float]:
    train, val = (
        [column.to(DEVICE) for column in default_collate(flat_digits(Path(folder), SOURCES, [split]))]
        for split in ("train", "val")
    )
    encoder = nn.Sequential(mlp(3072, 512, 192), nn.ReLU())
    mixer = nn.Sequential(nn.Linear(192, 64), nn.ReLU())
    objects = nn.Linear(64, 10)
    domains = nn.Linear(64, 3)
    network = nn.ModuleList([encoder, mixer, objects, domains]).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-3, fused=True)

    def epoch() -> None:
        for rows in torch.randperm(len(train[0]), device=DEVICE).split(256):
            x, y, d = (column[rows] for column in train)
            order = torch.randperm(len(rows), device=DEVICE)
            with autocast():
                z = encoder(x)
                mixed = mixer(torch.cat([z, torch.cat([z[:, :128], z[order, 128:]], 1)]))
                loss = cross_entropy(objects(mixed), y.repeat(2))
                loss = loss + 0.1 * cross_entropy(domains(mixed), torch.cat([d, d[order]]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad(), autocast():
            (objects(mixer(encoder(val[0]))).argmax(1) == val[1]).sum().item()

    return timed(epoch, 10)


def predict(backbone: str, folder: str, precision: str = "fastest") -> dict[str, int]:
    """The usual loop over an ImageFolder. The weights are random, which takes the same time."""
    size = 32 if backbone == "cnn" else 224
    prepare = transforms.Compose(
        [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    )
    network: nn.Module
    if backbone == "cnn":
        network = small_cnn(3, 1600).append(nn.Linear(256, 10))
    elif backbone.startswith("resnet"):
        network = models.get_model(backbone)
    else:
        import timm

        network = timm.create_model(backbone, num_classes=10, img_size=size)
    network.to(memory_format=torch.channels_last).to(DEVICE).eval()
    batches = DataLoader(datasets.ImageFolder(folder, prepare), 64, num_workers=8 if ON_GPU else 0)
    with torch.inference_mode(), nullcontext() if precision == "fp32" else autocast():
        labels = [network(x.to(DEVICE, memory_format=torch.channels_last)).softmax(1).argmax(1) for x, _ in batches]
    return {"images": len(torch.cat(labels).tolist())}


def check(folder: str) -> dict[str, int]:
    """Reads and hashes every picture, to find the unreadable and the repeated."""
    return {"pictures": len({hash(image.tobytes()) for image, _ in datasets.ImageFolder(folder)})}


def boosting(stages: str, *folders: str) -> dict[str, float]:
    """AdaBoost's first stages, with our trees and with the stock ones."""
    import numpy as np
    from sklearn.ensemble import AdaBoostClassifier
    from sklearn.tree import DecisionTreeClassifier

    from domaingen.fast.trees import PixelTree

    images, y = zip(*(pair for folder in folders for pair in datasets.ImageFolder(folder, np.ravel)), strict=True)
    x = np.stack(images)
    seconds = {}
    for name, tree, rows in (("ours", PixelTree, x), ("seconds", DecisionTreeClassifier, np.asfortranarray(x, "f"))):
        start = time.perf_counter()
        AdaBoostClassifier(tree(max_depth=10), n_estimators=int(stages), random_state=0).fit(rows, y)
        seconds[name] = (time.perf_counter() - start) / int(stages)
    return seconds


if __name__ == "__main__":
    jobs: list[Any] = [er_resnet, er_cnn, disent, predict, check, boosting]
    print(json.dumps({job.__name__: job for job in jobs}[sys.argv[1]](*sys.argv[2:])))
