"""Starts a head from its class names, as an image-text model embeds them."""

import torch

from domaingen.data.batches import Pool
from domaingen.engine import infer
from domaingen.metrics import best_temperature
from domaingen.networks.network import Network
from domaingen.options import Options


@torch.no_grad()
def anchor_head(network: Network, features: Pool, options: Options) -> None:
    """The sources set the embeddings' length, so names that mean nothing, such as class_0, come out near zero."""
    if not (options.anchored and network.kind.describe):
        return
    names = network.kind.describe(network.spec.classes, options.weights, options.cache_dir)
    names = names - names.mean(0)
    z = infer(network, features, features=True)
    similarities = (z - z.mean(0)) @ names.T
    weight = names / best_temperature(similarities.numpy(), features.labels)
    network.head[-1].load_state_dict({"weight": weight, "bias": -weight @ z.mean(0)})
