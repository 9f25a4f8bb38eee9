import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, GenerationConfig, GPT2LMHeadModel

from trainersmith.core.sampling.tokens import generate_tokens
from trainersmith.errors import DataError, ModelError

import tiny

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 8, 9], [10, 11], [10, 11], [12], [13, 14, 15]]
GROUPS = [0, 0, 1, 1, 2, 3]
ENDS = [tiny.EOS, 3, 4, 20, 21, 22, 23, 24]


def config(**overrides):
    settings = {"max_new_tokens": 6, "do_sample": True, "temperature": 0.7, "top_k": 0}
    return GenerationConfig(**(settings | {"eos_token_id": ENDS, "pad_token_id": tiny.PAD} | overrides))


def left_padded(embedding=None):
    ids = torch.tensor([[tiny.PAD] * (5 - len(row)) + row for row in PROMPTS])
    prompts = {"input_ids": ids} if embedding is None else {"inputs_embeds": embedding(ids).detach()}
    return prompts | {"attention_mask": (ids != tiny.PAD).long()}


def logits_alone(model, prompt, ids, start=None):
    model.eval()
    if start is not None:
        prompt = torch.tensor([prompt])
        output = model(prompt, torch.ones_like(prompt), decoder_input_ids=torch.tensor([[start, *ids[:-1]]]))
    else:
        row = torch.tensor([prompt + ids[:-1]])
        output = model(input_ids=row, attention_mask=torch.ones_like(row))
    return getattr(output, "logits", output)[0, -len(ids) :]


def assert_sampled_as_alone(model, completions, start=None):
    assert max(map(len, completions.ids)) > 1
    for prompt, ids, log_probs in zip(PROMPTS, completions.ids, completions.log_probs, strict=True):
        assert not set(ids[:-1]) & set(ENDS) and (ids[-1] in ENDS or len(ids) == 6)
        expected = (logits_alone(model, prompt, ids, start) / 0.7).log_softmax(-1)[range(len(ids)), ids]
        assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def cut(rows):
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ENDS), None)] for row in rows.tolist()]


class Recurrent(nn.Module):
    """Knows nothing of padding or positions."""

    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(tiny.VOCAB, 8), nn.Dropout(0.5)
        self.gru, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, tiny.VOCAB)

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None):
        vectors = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        return 3 * self.head(self.dropout(self.gru(vectors)[0]))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.calls = nn.Embedding(tiny.VOCAB, tiny.VOCAB), 0

    def forward(self, input_ids, attention_mask):
        self.calls += 1
        places = torch.arange(1, input_ids.shape[1] + 1) * attention_mask
        return (self.embedding(input_ids) * places[..., None]).sum(1, keepdim=True) / 5


class HandBuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Pooled(), Recurrent()

    def get_encoder(self):
        return self.encoder

    def forward(self, input_ids, attention_mask, decoder_input_ids, encoder_outputs=None):
        encoded = self.encoder(input_ids, attention_mask) if encoder_outputs is None else encoder_outputs
        return self.decoder(decoder_input_ids) + encoded


class Sharpened(GPT2LMHeadModel):
    def forward(self, input_ids=None, **kwargs):
        return 2 * super().forward(input_ids, **kwargs).logits


class CountsPlaces(GPT2LMHeadModel):
    def forward(self, input_ids=None, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = output.logits * (1 + torch.arange(input_ids.shape[1]))[:, None] ** 0.5
        return output


class TakesNoCache(GPT2LMHeadModel):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask=attention_mask)


class Delegating(nn.Module):
    def __init__(self, returns_prompt=True):
        super().__init__()
        self.lm, self.returns_prompt = tiny.lm("gpt2"), returns_prompt

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask=attention_mask)

    def generate(self, input_ids, **kwargs):
        return self.lm.generate(input_ids, **kwargs)[:, 0 if self.returns_prompt else input_ids.shape[1] :]


def adapted(adapter, family="gpt2", **settings):
    return peft.get_peft_model(tiny.lm(family), adapter(task_type="CAUSAL_LM", **settings))


def seq2seq(family):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    if family == "bart":
        sizes = {"d_model": 16, "init_std": 0.3, "forced_eos_token_id": None, "max_position_embeddings": 32}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    return AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, vocab_size=tiny.VOCAB, **sizes))


MODELS = {
    "llama": lambda: tiny.lm("llama", attention_dropout=0.5),
    "gpt2": lambda: tiny.lm("gpt2", resid_pdrop=0.5),
    "sliding window": lambda: tiny.lm("mistral", sliding_window=3),
    "lora": lambda: adapted(peft.LoraConfig, "llama", init_lora_weights=False),
    "prompt tuning": lambda: adapted(peft.PromptTuningConfig, num_virtual_tokens=3),
    "prefix tuning": lambda: adapted(peft.PrefixTuningConfig, num_virtual_tokens=3),
    "forward only": Recurrent,
    "altered logits": lambda: Sharpened(tiny.lm_config("gpt2")),
    "altered by place": lambda: CountsPlaces(tiny.lm_config("gpt2")),
    "no cache argument": lambda: TakesNoCache(tiny.lm_config("gpt2")),
    "own generate": Delegating,
    "own generate without the prompt": lambda: Delegating(returns_prompt=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_row_is_sampled_from_what_it_would_see_alone(name):
    model = MODELS[name]().train()
    next(model.children()).eval()
    modes = [module.training for module in model.modules()]
    completions = generate_tokens(model, left_padded(), config(), groups=GROUPS)
    assert [module.training for module in model.modules()] == modes
    assert_sampled_as_alone(model, completions)


@pytest.mark.parametrize("name", ["gpt2", "lora", "prompt tuning", "prefix tuning", "forward only"])
def test_an_embedding_prompt_is_continued_like_its_tokens(name):
    model = MODELS[name]()
    completions = generate_tokens(model, left_padded(model.get_input_embeddings()), config(), groups=GROUPS)
    assert_sampled_as_alone(model, completions)


@pytest.mark.parametrize("build", [lambda: seq2seq("t5"), lambda: seq2seq("bart"), HandBuilt])
def test_an_encoder_decoder_is_sampled_from_what_it_would_see_alone(build):
    model = build()
    completions = generate_tokens(model, left_padded(), config(decoder_start_token_id=2), groups=GROUPS)
    if isinstance(model, HandBuilt):
        assert model.encoder.calls == 1
    assert_sampled_as_alone(model, completions, start=2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": False, "temperature": None, "top_k": None},
        {"top_p": 0.8, "top_k": 9, "repetition_penalty": 1.5, "min_new_tokens": 2, "suppress_tokens": [7, 8]},
        {"num_beams": 2, "do_sample": False, "temperature": None, "top_k": None},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_a_stock_model_gives_the_tokens_of_generate(settings):
    model = tiny.lm().eval()
    torch.manual_seed(1)
    expected = cut(model.generate(**left_padded(), generation_config=config(**settings))[:, 5:])
    torch.manual_seed(1)
    assert generate_tokens(model, left_padded(), config(**settings), groups=GROUPS).ids == expected


def test_beam_search_from_forward_alone_gives_the_tokens_of_generate():
    beams = config(num_beams=3, do_sample=False, temperature=None, top_k=None)
    model = Delegating()
    expected = cut(model.lm.eval().generate(**left_padded(), generation_config=beams)[:, 5:])
    forward_only = type("ForwardOnly", (nn.Module,), {"forward": Delegating.forward})()
    forward_only.lm = model.lm
    assert generate_tokens(forward_only, left_padded(), beams).ids == expected


def test_a_stop_string_ends_a_row():
    tokenizer = tiny.tokenizer()
    settings = config(stop_strings=list("bcfghijlm"), eos_token_id=tiny.EOS, max_new_tokens=60)
    completions = generate_tokens(tiny.lm(), left_padded(), settings, tokenizer=tokenizer)
    for text in tokenizer.batch_decode(completions.ids):
        assert text.endswith((*"bcfghijlm", "<eos>"))
    assert len({len(ids) for ids in completions.ids}) > 1


def test_a_prompt_runs_once_and_finished_rows_are_dropped():
    model = tiny.lm()
    generate_tokens(model, left_padded(), config())  # the first call probes the model
    with tiny.Lookups(model.get_input_embeddings()) as lookups:
        lengths = [len(ids) for ids in generate_tokens(model, left_padded(), config(), groups=GROUPS).ids]
    shapes = lookups.shapes
    assert min(lengths) < max(lengths)
    assert shapes == [(4, 5)] + [(sum(length > step for length in lengths), 1) for step in range(1, max(lengths))]


def test_the_prompt_is_cut_only_if_every_row_starts_with_it():
    class Echo(nn.Module):
        def generate(self, idx, max_new_tokens, temperature):
            return [[*row, 30] if row[0] in self.echoed else [31] for row in idx.tolist()]

    model = Echo()
    model.echoed = {5, 10, 12, 13}
    assert generate_tokens(model, left_padded(), config()).ids == [[30]] * 6
    assert generate_tokens(model, left_padded(), config(), returns_prompt=False).ids == [[*p, 30] for p in PROMPTS]
    model.echoed = {12}
    assert generate_tokens(model, left_padded(), config()).ids == [[31]] * 4 + [[12, 30], [31]]


def test_a_generate_that_cannot_take_the_temperature_is_refused():
    model = Recurrent()
    model.generate = lambda input_ids: input_ids
    with pytest.raises(ModelError, match="neither generation_config nor temperature"):
        generate_tokens(model, left_padded(), config())


def test_an_empty_prompt_is_named():
    inputs = left_padded()
    inputs["attention_mask"][4] = 0
    with pytest.raises(DataError, match="row 4"):
        generate_tokens(tiny.lm(), inputs, config())


def test_a_long_completion_outgrows_the_caches_spare_room_and_stays_the_same():
    model, settings = tiny.lm().eval(), config(max_new_tokens=80, eos_token_id=tiny.EOS, min_new_tokens=40)
    torch.manual_seed(1)
    expected = model.generate(**left_padded(), generation_config=settings)[:, 5:].tolist()
    torch.manual_seed(1)
    completions = generate_tokens(model, left_padded(), settings, groups=GROUPS)
    assert completions.ids == [row[: len(ids)] for row, ids in zip(expected, completions.ids, strict=True)]
    assert min(map(len, completions.ids)) > 40
