"""Rebuilds a network from its checkpoint."""

from pathlib import Path

from domaingen.networks.saving import read_checkpoint
from models import Classifier, Head, Spec


def load_network(path: Path) -> Classifier:
    """The network in evaluation mode, on the CPU."""
    content = read_checkpoint(path)
    network = Classifier(Spec(**content["spec"] | {"head": Head(**content["spec"]["head"])}))
    network.load_state_dict(content["weights"])
    network.bf16 = content["precision"] == "bf16"
    return network.eval()
