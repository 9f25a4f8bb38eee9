import json
from pathlib import Path

import peft
import pytest
import torch
from torch import nn

from trainersmith import EmbedsCollator
from trainersmith.errors import CheckpointError, ModelError, SettingError
from trainersmith.models import LinearProjector, MLPProjector, PromptedLM, Resampler, SoftPrompt

import tiny


class Pooling(nn.Module):
    """Always three embeddings, as many as the longest row has vectors, and no mask to say so."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 48)

    def forward(self, vectors, mask):
        return self.out((vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).view(-1, 3, 16)


class Centring(nn.Linear):
    """Mixes a row's vectors and knows nothing of padding."""

    def forward(self, vectors):
        return super().forward(vectors - vectors.mean(1, keepdim=True))


class MaskedCentring(nn.Linear):
    def forward(self, vectors, attention_mask):
        return super().forward(vectors - vectors.sum(1, keepdim=True) / attention_mask.sum(1)[:, None, None])


class Mean(nn.Linear):
    def forward(self, vectors):
        return super().forward(vectors.mean(1))


ENCODERS = {
    "linear": lambda: LinearProjector(4, 16),
    "mlp": lambda: MLPProjector(4, 16, 8),
    "resampler": lambda: Resampler(4, 16, num_tokens=3, num_heads=2),
    "nn.Linear": lambda: nn.Linear(4, 16),
    "pooling": Pooling,
    "centring": lambda: Centring(4, 16),
    "masked": lambda: MaskedCentring(4, 16),
    "mean": lambda: Mean(4, 16),
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False),
    "pissa": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights="pissa"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def rows(width=4):
    generator = torch.Generator().manual_seed(1)
    shapes = [("ab<embeds>c", 3), (None, 1), ("abcde", 2), ("<embeds>a", 2), ("abc", 0)]
    return [{"prompt": text, "prompt_embeds": torch.randn(n, width, generator=generator)} for text, n in shapes]


def batch(width=4):
    return EmbedsCollator(tiny.tokenizer())(rows(width))


def logits(model, width=4):
    embeds, mask = model.eval().embed_prompt(batch(width))
    return model(inputs_embeds=embeds, attention_mask=mask).logits


def embed_text(lm, text):
    return lm.get_input_embeddings()(torch.tensor(tiny.tokenizer()(text)["input_ids"], dtype=torch.long))


@pytest.mark.parametrize("name", ENCODERS)
def test_a_prompt_is_its_text_around_its_own_vectors_encoded_alone(name):
    model = PromptedLM(tiny.lm(), encoder := ENCODERS[name]())
    embeds, mask = model.embed_prompt(batch())
    for row, actual, real in zip(rows(), embeds, mask, strict=True):
        vectors, middle = row["prompt_embeds"][None], torch.zeros(0, 16)
        if vectors.numel():
            takes_mask = name in ("resampler", "pooling", "masked")
            middle = encoder(vectors, torch.ones(vectors.shape[:2])) if takes_mask else encoder(vectors)
            middle = (middle[0] if name == "resampler" else middle).view(-1, 16)
        before, _, after = (row["prompt"] or "").rpartition("<embeds>")
        expected = torch.cat([embed_text(model.lm, before), middle, embed_text(model.lm, after)])
        assert real.tolist() == [0] * (len(real) - len(expected)) + [1] * len(expected)
        torch.testing.assert_close(actual[real.bool()], expected)
    embeds.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


def test_a_soft_prompt_from_text_starts_as_that_text():
    lm, tokenizer = tiny.lm(), tiny.tokenizer()
    model = PromptedLM(lm, SoftPrompt.from_text("say:", lm, tokenizer))
    embeds, _ = model.embed_prompt(EmbedsCollator(tokenizer)([{"prompt": "a<embeds>b"}]))
    torch.testing.assert_close(embeds[0], embed_text(lm, "asay:b"))


def test_a_rows_own_vectors_follow_the_soft_prompt():
    model = PromptedLM(tiny.lm(), SoftPrompt(2, 16))
    embeds, mask = model.embed_prompt(batch(16))
    assert mask.sum(1).tolist() == [8, 3, 9, 5, 5]
    torch.testing.assert_close(
        embeds[1, -3:], torch.cat([model.prompt_encoder.embeddings, rows(16)[1]["prompt_embeds"]])
    )


def test_what_cannot_work_is_named():
    with pytest.raises(ModelError, match=r"4 wide.*16 wide"):
        PromptedLM(tiny.lm()).embed_prompt(batch())
    with pytest.raises(ModelError, match="get_input_embeddings"):
        PromptedLM(nn.Linear(2, 2))
    with pytest.raises(ModelError, match=r"nn\.Module"):
        PromptedLM(tiny.lm(), lambda vectors: vectors)
    with pytest.raises(ModelError, match="holds a PromptedLM"):
        PromptedLM(peft.get_peft_model(PromptedLM(tiny.lm()), peft.LoraConfig(target_modules=["q_proj"])))
    with pytest.raises(ModelError, match="hidden state"):
        PromptedLM(tiny.lm(), nn.GRU(4, 16, batch_first=True)).embed_prompt(batch())
    with pytest.raises(SettingError, match="must divide"):
        Resampler(4, 16, num_heads=3)


@pytest.mark.parametrize("name", ["linear", "mlp", "resampler", "nn.Linear"])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_saved_model_reloads_in_one_call(name, frozen):
    model = PromptedLM(tiny.lm("gpt2").requires_grad_(not frozen), ENCODERS[name]())
    model.lm.generation_config.max_new_tokens = 4
    model.save_pretrained("saved")
    loaded = PromptedLM.from_pretrained(Path("saved").rename("moved"))
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generate(batch()).tolist() == model.generate(batch()).tolist()
    assert loaded.lm.lm_head.weight is loaded.lm.transformer.wte.weight
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("adapter", [*ADAPTERS, "injected"])
def test_a_peft_model_reloads_with_its_base(adapter):
    if adapter == "injected":
        (lm := tiny.lm()).add_adapter(ADAPTERS["lora"]())
    else:
        lm = peft.get_peft_model(tiny.lm(), ADAPTERS[adapter]())
    model = PromptedLM(lm, SoftPrompt(2, 16))
    model.save_pretrained("saved")
    assert torch.equal(logits(PromptedLM.from_pretrained("saved"), 16), logits(model, 16))


def test_each_part_keeps_its_dtype():
    model = PromptedLM(tiny.lm().bfloat16().requires_grad_(False), LinearProjector(4, 16))
    model.save_pretrained("saved")
    loaded = PromptedLM.from_pretrained("saved")
    assert (loaded.lm.dtype, loaded.prompt_encoder.projection.weight.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_classes_of_ones_own_are_asked_for_and_then_loaded():
    class Own(type(tiny.lm())):
        pass

    model = PromptedLM(Own(tiny.lm_config()).requires_grad_(False), Pooling())
    model.save_pretrained("saved")
    with pytest.raises(CheckpointError, match="lm=model"):
        PromptedLM.from_pretrained("saved", prompt_encoder=Pooling())
    with pytest.raises(CheckpointError, match="prompt_encoder=Pooling"):
        PromptedLM.from_pretrained("saved", lm=Own(tiny.lm_config()))
    with pytest.raises(CheckpointError, match="doesn't fit"):
        PromptedLM.from_pretrained("saved", lm=Own(tiny.lm_config()), prompt_encoder=Mean(4, 16))
    loaded = PromptedLM.from_pretrained("saved", lm=Own(tiny.lm_config()), prompt_encoder=Pooling())
    assert torch.equal(logits(loaded), logits(model))


def test_a_damaged_missing_or_newer_save_is_refused():
    model = PromptedLM(tiny.lm().requires_grad_(False), LinearProjector(4, 16))
    model.save_pretrained("saved")
    (frozen,) = Path("saved").glob("frozen-lm-*")
    frozen.write_bytes(frozen.read_bytes()[:-4] + bytes(4))
    with pytest.raises(CheckpointError, match="hash"):
        PromptedLM.from_pretrained("saved")
    frozen.unlink()
    with pytest.raises(CheckpointError, match=f"{frozen.name}, which is missing"):
        PromptedLM.from_pretrained("saved")
    with pytest.raises(CheckpointError, match="another frozen language model"):
        PromptedLM.from_pretrained("saved", lm=tiny.lm(initializer_range=0.1))
    assert torch.equal(logits(PromptedLM.from_pretrained("saved", lm=tiny.lm())), logits(model))
    Path("saved/prompted_lm.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(CheckpointError, match="format version 2"):
        PromptedLM.from_pretrained("saved")
    with pytest.raises(CheckpointError, match="local folder"):
        PromptedLM.from_pretrained("nowhere")
