"""SigLIP 2 ViT-B/16 (Tschannen et al., 2025), an image-text model pretrained on WebLI.

timm runs its image tower. open_clip runs its text tower, once for each set of class names.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from domaingen.errors import UserError
from domaingen.networks.network import Network
from domaingen.storage import DAMAGED_ARRAYS, atomic_write, digest, exclusive, stamp

MODEL, IMAGE_TOWER = "ViT-B-16-SigLIP2", "vit_base_patch16_siglip_224"
WEIGHTS, TOKENIZER, TOKENS = "open_clip_model.safetensors", "tokenizer.json", 64
PROMPTS = ("{}", "a photo of {}", "an image of {}", "a picture of a {}")


def _file(name: str, weights: str) -> str:
    """With --weights FILE, the tokenizer lies beside that file."""
    from huggingface_hub import hf_hub_download

    if weights != "pretrained":
        return weights if name == WEIGHTS else str(Path(weights).with_name(name))
    try:
        return hf_hub_download(f"timm/{MODEL}", name)
    except Exception as error:  # each client has its own kinds
        raise UserError(
            f"could not download {name} of siglip2: {error!s:.200}\nFetch it and {TOKENIZER} from "
            f"https://huggingface.co/timm/{MODEL} into one folder, and pass --backbone siglip2 --weights FILE."
        ) from error


def load_siglip(network: Network, weights: str) -> None:
    from safetensors import safe_open
    from timm.layers.pos_embed import resample_abs_pos_embed

    path, tower = _file(WEIGHTS, weights), network.backbone
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(f"visual.trunk.{name}") for name in tower.state_dict()}
        state["pos_embed"] = resample_abs_pos_embed(
            state["pos_embed"], [network.image_size // 16] * 2, num_prefix_tokens=0
        )
        tower.load_state_dict(state)
    except Exception as error:  # damaged files raise many kinds
        raise UserError(f"--weights: {path} is not {MODEL}'s {WEIGHTS}: {error!s:.300}") from error


@torch.no_grad()
def describe_classes(names: Sequence[str], weights: str, cache_dir: Path) -> Tensor:
    """(classes, 768), of length 1."""
    path = _file(WEIGHTS, weights)
    with exclusive(folder := cache_dir / f"names-{digest([names, PROMPTS, path, stamp(path)])}"):
        with suppress(*DAMAGED_ARRAYS), np.load(folder / "embeddings.npz") as stored:
            return torch.from_numpy(stored["embeddings"])
        import open_clip  # slow to import
        from tokenizers import Tokenizer

        if not Path(vocabulary := _file(TOKENIZER, weights)).is_file():
            raise UserError(f"--anchored needs {vocabulary}. Fetch it from https://huggingface.co/timm/{MODEL}.")
        tokenizer = Tokenizer.from_file(vocabulary).compile()
        with torch.random.fork_rng([]):
            model = open_clip.create_model(MODEL, pretrained=path).eval()
        rows = []
        for name in names:
            words = " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()
            encoded = [list(tokenizer.encode(prompt.format(words)).ids) for prompt in PROMPTS]
            tokens = torch.tensor([(ids + [0] * TOKENS)[:TOKENS] for ids in encoded])
            rows.append(model.encode_text(tokens, normalize=True).mean(0))
        embeddings = normalize(torch.stack(rows))
        with atomic_write(folder / "embeddings.npz") as file:
            np.savez(file, embeddings=embeddings.numpy())
        return embeddings
