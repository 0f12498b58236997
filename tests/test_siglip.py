"""siglip.py on a small model of the same build, with random weights and a vocabulary of single characters."""

import json
from dataclasses import replace

import open_clip
import pytest
import timm
import torch
from open_clip.tokenizer import canonicalize_text
from safetensors.torch import save_file
from torch.nn.functional import normalize

import models
from checkpoints import load_network
from domaingen.errors import UserError
from domaingen.networks import siglip
from domaingen.networks.network import shared_backbone

NAMES = ["किताब", "कुत्ता", "กุ้ง", "กั้ง", "Late_Blight", "x-ray", "café", "七", "long " * 40]
CHARACTERS = sorted(set("".join(NAMES + list(siglip.PROMPTS)).lower()))
END = 1
SMALL = {"embed_dim": 24, "depth": 1, "num_heads": 2}


def write_vocabulary(path):
    end = {"SpecialToken": {"id": "<eos>", "type_id": 0}}
    text = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    ending = {
        "type": "TemplateProcessing",
        "single": [text[0], end],
        "pair": [text[0], end, text[1], end],
        "special_tokens": {"<eos>": {"id": "<eos>", "ids": [END], "tokens": ["<eos>"]}},
    }
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<eos>", *CHARACTERS])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], "post_processor": ending, "model": model}))


@pytest.fixture
def small(tmp_path, monkeypatch):
    """The whole model as open_clip runs it, and the file of its weights."""
    config = open_clip.get_model_config(siglip.MODEL)
    config["embed_dim"] = SMALL["embed_dim"]
    config["text_cfg"] |= {"vocab_size": len(CHARACTERS) + 2, "width": 16, "heads": 2, "layers": 1}
    (tmp_path / "small-siglip.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "small-siglip.json")
    monkeypatch.setattr(siglip, "MODEL", "small-siglip")
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **settings: create_model(name, **settings | SMALL))
    torch.manual_seed(0)
    model = open_clip.create_model(siglip.MODEL).eval()
    save_file(model.state_dict(), tmp_path / siglip.WEIGHTS)
    write_vocabulary(tmp_path / siglip.TOKENIZER)
    yield model, str(tmp_path / siglip.WEIGHTS)
    shared_backbone.cache_clear()


@torch.no_grad()
def test_names_in_any_script_reach_the_text_tower_as_open_clip_passes_them(small, tmp_path):
    model, weights = small

    def embedding(name):
        texts = [canonicalize_text(prompt.format(name)) for prompt in siglip.PROMPTS]
        ids = [[2 + CHARACTERS.index(character) for character in text[:63]] + [END] for text in texts]
        return model.encode_text(torch.tensor([row + [0] * (64 - len(row)) for row in ids]), normalize=True).mean(0)

    expected = normalize(torch.stack(list(map(embedding, NAMES))))
    for _ in ("computed", "cached"):
        torch.testing.assert_close(siglip.embed_class_names(NAMES, weights, tmp_path), expected)
    assert len(expected.unique(dim=0)) == len(NAMES)


def test_an_anchored_run_has_open_clips_image_features(small, train, clean, tmp_path):
    model, weights = small
    run = train(clean, "deepall", backbone="siglip2", weights=weights, frozen=True, anchored=True, steps=2)
    pixels = torch.rand(2, 3, 224, 224) * 255
    torch.testing.assert_close(load_network(run.folder).backbone_output(pixels), model.encode_image(pixels / 127.5 - 1))


def test_a_missing_vocabulary_and_foreign_weights_are_named(small, tmp_path):
    _, weights = small
    (tmp_path / siglip.TOKENIZER).unlink()
    with pytest.raises(UserError, match=r"needs .*tokenizer\.json"):
        siglip.embed_class_names(NAMES, weights, tmp_path)
    save_file({"other": torch.zeros(1)}, weights)
    spec = models.Spec(("a", "b"), (3, 32, 32), 32, (0,), (1,), "cnn")
    with pytest.raises(UserError, match="is not small-siglip's"):
        models.Classifier(replace(spec, backbone="siglip2"), weights)
