"""SigLIP 2 ViT-B/16 (Tschannen et al., 2025), an image-text model pretrained on WebLI.

timm runs its image tower. open_clip runs its text tower, once for each set of class names.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import normalize

from domaingen.errors import UserError
from domaingen.fingerprint import file_hash
from domaingen.networks.backbones import Backbone, Built, Shape, build_timm, from_the_hub
from domaingen.storage import DAMAGED_ARRAYS, atomic_write, digest, exclusive, stamp

MODEL = "ViT-B-16-SigLIP2"
IMAGE_TOWER = "vit_base_patch16_siglip_224"
WEIGHTS = "open_clip_model.safetensors"
TOKENIZER = "tokenizer.json"
TOKENS = 64
PATCH = 16
PROMPTS = ("{}", "a photo of {}", "an image of {}", "a picture of a {}")


def _file(name: str, weights: str) -> str:
    """With --weights FILE, the tokenizer lies beside that file."""
    if weights != "pretrained":
        return weights if name == WEIGHTS else str(Path(weights).with_name(name))
    try:
        return from_the_hub(f"timm/{MODEL}", name)
    except Exception as error:  # each client has its own kinds
        raise UserError(
            f"could not download {name} of siglip2: {error!s:.200}\nFetch it and {TOKENIZER} from "
            f"https://huggingface.co/timm/{MODEL} into one folder, and pass --backbone siglip2 --weights FILE."
        ) from error


def load_siglip(backbone: Backbone, shape: Shape, weights: str) -> Built:
    path = _file(WEIGHTS, weights)
    from timm.layers.pos_embed import resample_abs_pos_embed  # slow to import

    with torch.device("meta"):  # random weights would take longer to draw than the real ones to read
        tower, width = build_timm(IMAGE_TOWER, shape)
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(f"visual.trunk.{name}").float() for name in tower.state_dict()}
        grid = [shape[-1] // PATCH] * 2
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], grid, num_prefix_tokens=0)
        tower.load_state_dict(state, assign=True)
    except Exception as error:  # damaged files raise many kinds
        raise UserError(f"--weights: {path} is not {MODEL}'s {WEIGHTS}: {error!s:.300}") from error
    return tower, width


def prompts_for(name: str) -> list[str]:
    """The texts whose embeddings are averaged for a class. `DenseForest` is read as two words."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return [prompt.format(words) for prompt in PROMPTS]


def tokenize(texts: Sequence[str], vocabulary: str) -> Tensor:
    """(texts, TOKENS), as open_clip's own tokenizer gives them; that one would need the transformers package."""
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(vocabulary)
    if hasattr(tokenizer, "compile"):  # version 1 needs it, and Colab has an earlier one
        tokenizer = tokenizer.compile()
    canonicalize = get_clean_fn("canonicalize")
    tokens = torch.zeros(len(texts), TOKENS, dtype=torch.int64)
    for row, text in zip(tokens, texts, strict=True):
        ids = list(tokenizer.encode(canonicalize(text)).ids)
        if len(ids) > TOKENS:
            ids = ids[: TOKENS - 1] + ids[-1:]  # the last marks the end
        row[: len(ids)] = torch.tensor(ids)
    return tokens


@torch.no_grad()
def embed_class_names(names: Sequence[str], weights: str, cache_dir: Path) -> Tensor:
    """The text embedding of each class name: (classes, 768), of length 1."""
    path = _file(WEIGHTS, weights)
    folder = cache_dir / f"names-{digest([names, path, stamp(path), file_hash(Path(__file__))])}"
    with exclusive(folder):
        with suppress(*DAMAGED_ARRAYS), np.load(folder / "embeddings.npz") as stored:
            return torch.from_numpy(stored["embeddings"])
        import open_clip  # slow to import

        vocabulary = _file(TOKENIZER, weights)
        if not Path(vocabulary).is_file():
            raise UserError(f"--anchored needs {vocabulary}. Fetch it from https://huggingface.co/timm/{MODEL}.")
        tokens = tokenize([prompt for name in names for prompt in prompts_for(name)], vocabulary)
        with torch.random.fork_rng([]):
            model = open_clip.create_model(MODEL, pretrained=path).eval()
        rows = [model.encode_text(prompts, normalize=True).mean(0) for prompts in tokens.split(len(PROMPTS))]
        embeddings = normalize(torch.stack(rows))
        with atomic_write(folder / "embeddings.npz") as file:
            np.savez(file, embeddings=embeddings.numpy())
        return embeddings
