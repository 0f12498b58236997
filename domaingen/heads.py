"""Starts a head on a pretrained backbone's features, before the run's own steps."""

import torch

from domaingen.data.batches import Pool, Sampler
from domaingen.data.splits import SourceData
from domaingen.engine import infer
from domaingen.fast.gpu import fastest_update
from domaingen.features import FeatureCache
from domaingen.method import Method
from domaingen.metrics import best_temperature


def warm_start_head(method: Method, sources: SourceData, as_features: FeatureCache) -> None:
    """An untrained head would send the backbone large, random gradients (Kumar et al., 2022)."""
    options = method.options
    if not (options.anchored or options.head_steps):
        return
    features = Sampler(list(map(as_features, sources.train)), options, as_features.device)
    if options.anchored:
        start_from_class_names(method, features.pool)
    update = fastest_update(method.train(), features)
    for _ in range(options.head_steps):
        update()


@torch.no_grad()
def start_from_class_names(method: Method, features: Pool) -> None:
    """The sources set the text embeddings' length, so names that mean nothing, such as class_0, come out near zero."""
    network = method.network
    assert network.kind.text_embeddings
    names = network.kind.text_embeddings(network.spec.classes, method.options.weights, method.options.cache_dir)
    names = names - names.mean(0)
    z = infer(network, features, features=True)
    similarities = (z - z.mean(0)) @ names.T
    weight = names / best_temperature(similarities.numpy(), features.labels)
    network.head[-1].load_state_dict({"weight": weight, "bias": -weight @ z.mean(0)})
