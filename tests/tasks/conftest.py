import json
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertModel,
    ResNetConfig,
    ResNetForImageClassification,
    T5Config,
    T5ForConditionalGeneration,
)

import tiny


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def plot_only_where_tested(request, monkeypatch):
    if "plot" not in request.node.name:
        monkeypatch.setattr("trainersmith.tasks.trainer.plot_losses", lambda *args: None)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Folders of tiny pretrained models, by kind."""
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    ids = {"vocab_size": tiny.VOCAB, "pad_token_id": tiny.PAD}
    bert = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    models = {
        "lm": AutoModelForCausalLM.from_config(tiny.lm_config(initializer_range=0.1)),
        "bert": BertModel(BertConfig(**ids, **bert, max_position_embeddings=32)),
        "t5": T5ForConditionalGeneration(T5Config(**ids, **t5, eos_token_id=tiny.EOS, decoder_start_token_id=tiny.PAD)),
        "resnet": ResNetForImageClassification(
            ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(root / name)
        if name != "resnet":
            tiny.tokenizer().save_pretrained(root / name)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (root / "resnet" / "preprocessor_config.json").write_text(json.dumps(processor))
    return {name: str(root / name) for name in models}


@pytest.fixture
def quick():
    """Settings for a short and quiet run."""
    return {"output_dir": "run", "max_steps": 2, "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}


@pytest.fixture
def texts():
    Path("texts.txt").write_text("".join(f"row {number} of text\n" for number in range(12)))
    return "texts.txt"


@pytest.fixture
def reviews():
    rows = [f"{n};{'good good' if n % 2 else 'bad bad'};{'liked' if n % 2 else 'disliked'}\n" for n in range(16)]
    Path("reviews.csv").write_text("ID;Review;Label\n" + "".join(rows))
    return "reviews.csv"


@pytest.fixture
def pictures():
    """A folder of red, green and blue images, with a subfolder for each colour."""
    random = np.random.default_rng(0)
    for channel, colour in enumerate(["red", "green", "blue"]):
        Path("pictures", colour).mkdir(parents=True)
        for number in range(4):
            pixels = random.integers(0, 40, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 200
            Image.fromarray(pixels).save(f"pictures/{colour}/{number}.png")
    return "pictures"
