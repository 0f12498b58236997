"""What each tuned path gains alone: forward and backward passes on a CPU, with all of them and with each taken out.

python -m benchmarks.parts
"""

import json
import os
import sys

from benchmarks.measure import python

PARTS = ("nothing", "winograd", "malloc settings", "huge pages")
PASSES = {"resnet18": ((64, 3, 224, 224), 2), "cnn": ((160, 1, 28, 28), 30)}  # the batch, and how many are timed


def pass_without(part: str, backbone: str) -> dict[str, float]:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "0" if part == "huge pages" else "1"  # before PyTorch is imported
    import torch
    from torch import nn

    import models as models  # it registers the backbones
    from benchmarks.plain import timed
    from domaingen.fast.winograd import WinogradConv2d
    from domaingen.hardware import tune
    from domaingen.networks.backbones import find_backbone

    if part != "malloc settings":
        tune(torch.device("cpu"), half_precision=False)
    if part == "winograd":
        WinogradConv2d.forward = nn.Conv2d.forward  # type: ignore[assignment, method-assign]
    shape, repeats = PASSES[backbone]
    network = find_backbone(backbone).build(shape[1:])[0].to(memory_format=torch.channels_last)
    x = torch.randn(shape).to(memory_format=torch.channels_last)
    return timed(lambda: network(x).sum().backward(), repeats)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(pass_without(*sys.argv[1:])))
    else:
        for name in PASSES:
            for left_out in PARTS:
                seconds = python("-m", "benchmarks.parts", left_out, name).json()["seconds"]
                print(f"{name} without {left_out}: {seconds:.3g} s", flush=True)
