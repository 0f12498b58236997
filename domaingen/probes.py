"""Whether DisEnt disentangles: what a linear classifier can read from each half of its features."""

import numpy as np
import torch

from domaingen.data.batches import Pool
from domaingen.data.splits import SourceData, count
from domaingen.engine import infer
from domaingen.metrics import Scores, percent_correct
from domaingen.networks.network import Network

MAX_IMAGES = 4000  # to fit on, and as many to score on


def probe_halves(network: Network, data: SourceData, device: torch.device) -> Scores:
    """Logistic regression, fitted on source training images and scored on source validation."""
    from sklearn.linear_model import LogisticRegression  # slow to import
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    if not count(data.val):
        return {"probes": None}
    train, val = (
        Pool([split.sample(MAX_IMAGES // len(part)) for split in part], device) for part in (data.train, data.val)
    )
    fitted_on, scored_on = (infer(network, pool, features=True).double().numpy() for pool in (train, val))
    halves = {"invariant": slice(network.invariant_dim), "specific": slice(network.invariant_dim, None)}
    questions = {"class": (train.labels, val.labels), "domain": (train.domains, val.domains)}
    scores = {}
    with threadpool_limits(1):  # on matrices this small, threads cost far more than they save
        for question, (known, answers) in questions.items():
            for half, columns in halves.items():
                if len(np.unique(known)) > 1:
                    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000, tol=1e-3))
                    predicted = probe.fit(fitted_on[:, columns], known).predict(scored_on[:, columns])
                    scores[f"{question}_from_{half}"] = percent_correct(predicted, answers)
    return {"probes": scores}
