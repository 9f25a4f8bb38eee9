import json
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn

from trainersmith import EmbedsArguments, EmbedsTrainer, Term
from trainersmith.errors import CheckpointError, DataError, ModelError, SettingError
from trainersmith.losses import Distillation
from trainersmith.models import LinearProjector, PromptedLM, Resampler, SoftPrompt

import tiny

TOKENIZER = tiny.tokenizer()


def rows(width=4):
    generator = torch.Generator().manual_seed(1)
    shapes = [
        ("ab<embeds>c", 3, "yes"),
        (None, 1, "n"),
        ("abcde", 2, "maybe so"),
        ([{"role": "user", "content": "x<embeds>"}], 5, "ok"),
        ("abc", 0, "fine"),
        ("<embeds>:", 2, "7"),
    ]
    return [
        {"prompt": prompt, "prompt_embeds": torch.randn(n, width, generator=generator), "completion": completion}
        for prompt, n, completion in shapes
    ]


def ids(text):
    return torch.tensor(TOKENIZER(text)["input_ids"], dtype=torch.long)


def prompt_by_hand(model, row):
    text, table, encoder = row["prompt"] or "", model.lm.get_input_embeddings(), model.prompt_encoder
    before, _, after = (text if isinstance(text, str) else f"u:{text[0]['content']}<eos>\na:").rpartition("<embeds>")
    vectors = row["prompt_embeds"][None]
    if isinstance(encoder, SoftPrompt):
        middle = torch.cat([encoder.embeddings, vectors[0]])
    elif not vectors.numel():
        middle = torch.zeros(0, 16)
    elif isinstance(encoder, Resampler):
        middle = encoder(vectors, torch.ones(vectors.shape[:2]))[0][0]
    else:
        middle = vectors[0] if encoder is None else encoder(vectors)[0]
    return torch.cat([table(ids(before)), middle, table(ids(after))])


def logits_by_hand(model, row):
    """The logits that predict the completion, from this row alone."""
    target = ids(row["completion"] + "<eos>")
    embeds = torch.cat([prompt_by_hand(model, row), model.lm.get_input_embeddings()(target)])[None]
    logits = model(inputs_embeds=embeds, attention_mask=torch.ones(embeds.shape[:2], dtype=torch.long)).logits
    return logits[0, -len(target) - 1 : -1], target


def nll_by_hand(model, data):
    logits, targets = zip(*(logits_by_hand(model, row) for row in data), strict=True)
    return F.cross_entropy(torch.cat(logits), torch.cat(targets))


def greedy_by_hand(model, row, limit):
    embeds, tokens = prompt_by_hand(model, row), []
    while len(tokens) < limit and tiny.EOS not in tokens:
        tokens.append(int(model(inputs_embeds=embeds[None]).logits[0, -1].argmax()))
        embeds = torch.cat([embeds, model.lm.get_input_embeddings()(torch.tensor(tokens[-1:]))])
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def trainer_for(model, data=None, cls=EmbedsTrainer, settings=None, **kwargs):
    args = tiny.arguments(EmbedsArguments, **(settings or {}))
    data = rows() if data is None else data
    return cls(model, args, train_dataset=data, eval_dataset=data, processing_class=TOKENIZER, **kwargs)


def frozen(family="gpt2", **overrides):
    return PromptedLM(tiny.lm(family, **overrides).requires_grad_(False), LinearProjector(4, 16))


def with_adapter(config):
    return PromptedLM(peft.get_peft_model(tiny.lm(), config), LinearProjector(4, 16))


def lora():
    return with_adapter(peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False))


class Biased(PromptedLM):
    def __init__(self):
        super().__init__(tiny.lm(), LinearProjector(4, 16))
        self.bias = nn.Parameter(torch.zeros(tiny.VOCAB))

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None):
        output = super().forward(input_ids, attention_mask, inputs_embeds)
        output.logits = output.logits + self.bias
        return output


class Centring(nn.Linear):
    def forward(self, vectors):
        return super().forward(vectors - 0.5 * vectors.mean(1, keepdim=True))


CASES = {
    "frozen": (frozen, 4, {}),
    "accumulated": (frozen, 4, {"rows": 2, "accumulation": 3}),
    "a batch without vectors": (frozen, 4, {"rows": 1, "accumulation": 6}),
    "own encoder": (lambda: PromptedLM(frozen().lm, Centring(4, 16)), 4, {"rows": 1, "accumulation": 6}),
    "plain path": (frozen, 4, {"fast_path": False}),
    "checkpointing": (frozen, 4, {"activation_checkpointing": True}),
    "resampler": (lambda: PromptedLM(tiny.lm(), Resampler(4, 16, 3, 2)), 4, {"rows": 4, "accumulation": 2}),
    "soft prompt": (lambda: PromptedLM(tiny.lm().requires_grad_(False), SoftPrompt(2, 16)), 16, {}),
    "no encoder": (lambda: PromptedLM(tiny.lm("gemma")), 16, {}),
    "lora": (lora, 4, {}),
    "prefix": (lambda: with_adapter(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), 4, {}),
    "own forward": (Biased, 4, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_the_gradient_of_the_rows_taken_alone(case):
    build, width, settings = CASES[case]
    model, data = build(), rows(width)
    expected = tiny.gradient_of(lambda copy: nll_by_hand(copy, data), model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer_for(model, data, settings=settings)), expected)


@pytest.mark.parametrize("build", [frozen, Biased])
def test_a_stock_language_model_and_a_subclass_take_the_fast_path(build):
    trainer = trainer_for(build(), settings={"bf16": True})
    trainer.train()
    assert trainer.fast_path_report()["packing"] and trainer.fast_path_report()["light_head"]


def test_an_override_of_embed_prompt_reads_any_column_and_pads_on_any_side():
    class Own(EmbedsTrainer):
        def embed_prompt(self, model, batch):
            embeds = model.prompt_encoder(2 * batch["features"])
            return embeds, torch.arange(embeds.shape[1]) < batch["count"][:, None]

        def loss_terms(self, outputs, batch):
            return Term(-outputs.log_probs, per="token", weight=3.0)

    model, data = frozen(), [row for row in rows() if len(row["prompt_embeds"])]
    own = [
        {"features": r["prompt_embeds"] / 2, "count": len(r["prompt_embeds"]), "completion": r["completion"]}
        for r in data
    ]
    expected = tiny.gradient_of(lambda copy: 3 * nll_by_hand(copy, [row | {"prompt": None} for row in data]), model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer_for(model, own, Own)), expected)


def test_a_teacher_embeds_the_prompt_with_its_own_encoder():
    model, teacher = frozen(), PromptedLM(tiny.lm("llama"), nn.Linear(4, 16))

    def divergence(copy):
        ours, theirs = (
            torch.cat([logits_by_hand(m, row)[0] for row in rows()]).log_softmax(1) for m in (copy, teacher)
        )
        return F.kl_div(ours, theirs.detach(), log_target=True, reduction="batchmean")

    expected = tiny.gradient_of(divergence, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer_for(model, loss=Distillation(teacher))), expected)


def test_evaluation_gives_the_loss_and_greedy_text_of_each_row_alone():
    model, seen = frozen(), []

    def compute_metrics(prediction):
        seen.extend(TOKENIZER.batch_decode(prediction.predictions, skip_special_tokens=True))
        return {}

    settings = {"predict_with_generate": True, "generation_max_length": 5, "per_device_eval_batch_size": 4}
    trainer = trainer_for(model, settings=settings, compute_metrics=compute_metrics)
    expected = [greedy_by_hand(model.eval(), row, 5) for row in rows()]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(nll_by_hand(model, rows()).item(), rel=1e-5)
    assert seen == trainer.generate(rows()) == expected
    assert trainer.generate([rows()[1]["prompt_embeds"], "abc"]) == [expected[1], expected[4]]


def test_long_completions_are_cut_and_counted():
    model = frozen()
    metrics = trainer_for(model, settings={"max_length": 4}).evaluate()
    logits, targets = zip(*(logits_by_hand(model, row) for row in rows()), strict=True)
    expected = F.cross_entropy(torch.cat([each[:4] for each in logits]), torch.cat([each[:4] for each in targets]))
    assert (metrics["eval_truncated_rows"], metrics["eval_loss"]) == (2, pytest.approx(expected.item(), rel=1e-5))


def test_arrow_rows_streams_and_model_init_train_alike():
    data = [row | {"prompt": "a<embeds>", "prompt_embeds": row["prompt_embeds"].tolist()} for row in rows()]
    lm, encoder = tiny.lm(), LinearProjector(4, 16)
    expected = tiny.gradient_of(
        lambda copy: nll_by_hand(copy, [row | {"prompt": "a<embeds>"} for row in rows()]), PromptedLM(lm, encoder)
    )
    for dataset in Dataset.from_list(data), Dataset.from_list(data).to_iterable_dataset():
        trainer = trainer_for(None, dataset, model_init=lambda: tiny.lm(), prompt_encoder=encoder)
        trainer.train()
        pairs = zip(PromptedLM(lm, encoder).named_parameters(), trainer.model.parameters(), strict=True)
        tiny.assert_same_gradient({name: (old - new).detach() for (name, old), new in pairs}, expected)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"prompt_embeds": torch.zeros(2, 5)}, r"shape \(2, 5\), but the model takes vectors of width 4"),
        ({"prompt_embeds": torch.full((2, 4), torch.nan)}, "NaN"),
        ({"prompt_embeds": torch.zeros(95, 4), "prompt": None}, "95 embeddings, and 4 tokens.*context is 96"),
        ({"prompt_embeds": None, "prompt": ""}, "empty prompt"),
    ],
)
def test_a_faulty_row_is_named_by_its_place_in_the_data_set(fault, message):
    data = rows() * 4
    data[18] = data[18] | fault
    trainer = trainer_for(frozen(), data, settings={"max_steps": 3})
    with pytest.raises(DataError, match=f"Row 18 of train_dataset .*{message}"):
        trainer.train()
    with pytest.raises(DataError, match=f"Row 18 of the evaluation data .*{message}"):
        trainer.evaluate()


def test_generate_names_a_faulty_prompt_by_its_place():
    with pytest.raises(DataError, match=r"Row 12 of the prompts .*96 embeddings"):
        trainer_for(frozen()).generate([*rows(), *rows(), torch.zeros(96, 4)], max_new_tokens=1)


def test_mistakes_in_the_set_up_are_named():
    with pytest.raises(DataError, match="prompt encoder would never run"):
        trainer_for(frozen(), [{"prompt": "a", "embeds": [1.0] * 4, "completion": "b"}]).train()
    with pytest.raises(DataError, match="no 'completion'"):
        trainer_for(frozen(), [{"prompt_embeds": [1.0] * 4, "answer": "b"}]).train()
    with pytest.raises(SettingError, match="already a PromptedLM"):
        trainer_for(frozen(), prompt_encoder=nn.Linear(4, 16))

    class NoMask(EmbedsTrainer):
        def embed_prompt(self, model, batch):
            return model.prompt_encoder(batch["prompt_embeds"])

    with pytest.raises(ModelError, match=r"returned \(6, 5, 16\). It must return \(inputs_embeds, attention_mask\)"):
        trainer_for(frozen(), cls=NoMask).train()


SAVING = {"rows": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
SAVING |= {"learning_rate": 0.05}


def test_a_frozen_model_is_written_once_and_what_is_saved_stands_alone():
    trainer = trainer_for(frozen(), settings=SAVING)
    trainer.train()
    (shared,) = Path("out").rglob("frozen-lm-*")
    assert json.loads(Path("out/checkpoint-2/prompted_lm.json").read_text())["frozen"]["path"] == f"../{shared.name}"
    assert all(name.startswith("prompt_encoder.") for name in load_file("out/checkpoint-4/model.safetensors"))

    expected = trainer.generate(rows(), max_new_tokens=5)
    trainer.save_model("final")
    moved = Path("out").rename("elsewhere")
    for folder in "final", moved / "checkpoint-4":
        assert trainer_for(PromptedLM.from_pretrained(folder)).generate(rows(), max_new_tokens=5) == expected


@pytest.mark.parametrize("build", [frozen, lora, lambda: PromptedLM(tiny.lm("gpt2"), nn.Linear(4, 16))])
def test_a_resumed_run_is_the_uninterrupted_one(build):
    whole = trainer_for(build(), settings=SAVING)
    whole.train()
    resumed = trainer_for(build(), settings=SAVING)
    resumed.train("out/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_refuses_another_frozen_model():
    trainer_for(frozen(), settings=SAVING).train()
    with pytest.raises(CheckpointError, match="another frozen language model"):
        trainer_for(frozen(initializer_range=0.1), settings=SAVING).train("out/checkpoint-2")


def test_the_best_model_comes_back():
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = trainer_for(lora(), settings=SAVING | best | {"metric_for_best_model": "loss", "greater_is_better": True})
    trainer.train()
    first, last = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert first > last
    assert nll_by_hand(trainer.model, rows()).item() == pytest.approx(first, rel=1e-5)
