import copy

import peft
import pytest
import torch
from datasets import Dataset
from torch import nn

from trainersmith import EmbedsGRPOTrainer, EmbedsTrainer
from trainersmith.errors import DataError, ModelError, SettingError
from trainersmith.models import LinearProjector, PromptedLM

import policies
import tiny
from policies import logged


def embeds_rows(width=6, chat=False):
    generator = torch.Generator().manual_seed(0)
    prompts = ["say <embeds> now", None, "what is it?", "<embeds>"]
    if chat:
        prompts = [[{"role": "user", "content": text or "hi"}] for text in prompts]
    vectors = [torch.randn(count, width, generator=generator) for count in (3, 9, 1, 2)]
    return [
        {"prompt": p, "prompt_embeds": v, "label": i} for i, (p, v) in enumerate(zip(prompts, vectors, strict=True))
    ]


def trainer(model, encoder=None, cls=EmbedsGRPOTrainer, rows=None, arguments=None, **settings):
    rows = embeds_rows() if rows is None else rows
    return policies.trainer(model, cls, rows, arguments={"prompt_encoder": encoder} | (arguments or {}), **settings)


def log_probs_alone(model, row, temperature=1.0):
    tokenizer, text = tiny.tokenizer(), row["prompt"]
    if isinstance(text, list):
        text = tokenizer.apply_chat_template(text, tokenize=False, add_generation_prompt=True)
    before, _, after = text.rpartition("<embeds>")
    embed = lambda ids: model.lm.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))  # noqa: E731
    vectors = torch.as_tensor(row["prompt_embeds"])
    vectors = vectors if model.eval().prompt_encoder is None else model.prompt_encoder(vectors[None])[0]
    parts = [embed(tokenizer(before)["input_ids"]), vectors, embed(tokenizer(after)["input_ids"] + row["ids"][:-1])]
    embeds = torch.cat(parts)[None]
    output = model.lm(inputs_embeds=embeds, attention_mask=torch.ones(embeds.shape[:2], dtype=torch.long))
    return policies.picked(output, row["ids"], temperature)


def projector():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.5))


JOBS = {
    "gpt2": lambda: (tiny.lm("gpt2", resid_pdrop=0.3), projector(), {}),
    "frozen llama": lambda: (tiny.lm().requires_grad_(False), projector(), {}),
    "chat": lambda: (tiny.lm(), projector(), {"rows": embeds_rows(chat=True)}),
    "no encoder": lambda: (tiny.lm(), None, {"rows": embeds_rows(16)}),
    "forward only": lambda: (policies.Recurrent(), projector(), {}),
    "altered subclass": lambda: (policies.Biased(), projector(), {}),
    "lora": lambda: (tiny.lm(), projector(), {"arguments": {"peft_config": peft.LoraConfig(init_lora_weights=False)}}),
    "prefix tuning": lambda: (policies.adapted(peft.PrefixTuningConfig, num_virtual_tokens=2), projector(), {}),
    "plain path": lambda: (tiny.lm("gpt2"), projector(), {"fast_path": False}),
    "arrow": lambda: (
        tiny.lm(),
        projector(),
        {"rows": Dataset.from_dict({"prompt_embeds": [row["prompt_embeds"].tolist() for row in embeds_rows()]})},
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_one_step_is_the_policy_gradient_of_each_row_alone(name):
    lm, encoder, settings = JOBS[name]()
    # Two rows are half of a group, and eight hold prompts of two lengths.
    rows = 2 if name in ("gpt2", "forward only", "lora") else 8
    settings |= {"per_device_train_batch_size": rows, "accumulation": 16 // rows}
    grpo = trainer(lm, encoder, temperature=0.7, beta=0.1, **settings)
    before = copy.deepcopy(grpo.model)
    gradient = tiny.trained_gradient(grpo)
    expected = policies.policy_gradient(before, grpo.reward_funcs[0].rows, log_probs_alone, temperature=0.7)
    tiny.assert_same_gradient(gradient, expected)
    assert encoder is None or gradient["prompt_encoder.0.weight"].any()
    assert logged(grpo, "logprob_gap")[0] < 1e-4 and abs(logged(grpo, "kl")[0]) < 1e-6


def test_vectors_stay_with_their_rows_over_the_steps_of_a_cycle():
    """The rows of each step are known only to TRL's shuffle, so a mix-up would show as a gap or a KL."""
    settings = {"steps_per_generation": 4, "per_device_train_batch_size": 4, "num_iterations": 2, "max_steps": 8}
    grpo = trainer(
        tiny.lm(),
        projector(),
        learning_rate=0.0,
        beta=0.1,
        eval_strategy="steps",
        eval_steps=3,
        arguments={"eval_dataset": embeds_rows()[::-1]},
        **settings,
    )
    grpo.train()
    assert len(logged(grpo, "kl")) == 8 and len(logged(grpo, "eval_kl")) >= 2
    assert max(logged(grpo, "kl") + logged(grpo, "logprob_gap") + logged(grpo, "eval_logprob_gap")) < 1e-5


def test_the_reference_keeps_the_initial_encoder_and_holds_no_frozen_lm():
    grpo = trainer(tiny.lm().requires_grad_(False), projector(), beta=0.5, use_bias_correction_kl=False)
    initial = copy.deepcopy(grpo.model)
    grpo.train()
    metrics = grpo.evaluate(embeds_rows()[:2])
    rows = grpo.reward_funcs[0].rows[8:]
    behind = torch.cat([log_probs_alone(initial, row) - log_probs_alone(grpo.model, row) for row in rows])
    assert metrics["eval_kl"] == pytest.approx((behind.exp() - behind - 1).mean().item(), rel=1e-3)
    assert metrics["eval_kl"] > 1e-3
    assert set(grpo.ref_model.state_dict()) == {"prompt_encoder.0.weight", "prompt_encoder.0.bias"}


def test_embed_prompt_builds_the_prompt_from_any_column():
    class ByLabel(EmbedsGRPOTrainer):
        def embed_prompt(self, model, batch):
            # Padded on the right: the row with label n has n + 1 vectors.
            embeds = model.prompt_encoder(batch["label"])[:, None].expand(-1, 4, -1)
            return embeds, torch.arange(4) <= batch["label"][:, None]

    def log_probs(model, row):
        tokens = model.lm.get_input_embeddings()(torch.tensor(row["ids"][:-1], dtype=torch.long))
        embeds = torch.cat([model.prompt_encoder(torch.tensor([row["label"]] * (row["label"] + 1))), tokens])
        return policies.picked(model.lm(inputs_embeds=embeds[None]), row["ids"])

    grpo = trainer(tiny.lm("gpt2"), nn.Embedding(4, 16), ByLabel, [{"label": n} for n in range(4)], accumulation=2)
    before = copy.deepcopy(grpo.model)
    gradient = tiny.trained_gradient(grpo)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows, log_probs))


def test_a_loss_of_ones_own_scores_each_row_with_its_vectors():
    class Reinforce(EmbedsGRPOTrainer):
        def compute_loss(self, model, inputs, **_):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
            log_probs = self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])[0]
            return -(inputs["advantages"][:, None] * log_probs).sum() / inputs["num_items_in_batch"]

    grpo = trainer(tiny.lm(), projector(), Reinforce, accumulation=2)
    before = copy.deepcopy(grpo.model)
    gradient = tiny.trained_gradient(grpo)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows, log_probs_alone))


def test_what_embeds_trainer_saved_continues_here():
    rows = [row | {"completion": "ok"} for row in embeds_rows()]
    given = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "prompt_encoder": LinearProjector(6, 16)}
    supervised = EmbedsTrainer(tiny.lm().requires_grad_(False), tiny.arguments(), **given)
    supervised.train()
    supervised.save_model("warm")
    grpo = EmbedsGRPOTrainer("warm", policies.Reward(), policies.config(), rows)
    gradient = tiny.trained_gradient(grpo)
    expected = policies.policy_gradient(supervised.model, grpo.reward_funcs[0].rows, log_probs_alone)
    tiny.assert_same_gradient(gradient, expected)


def test_a_saved_model_goes_on_training_from_its_folder():
    first = trainer(tiny.lm().requires_grad_(False), nn.Linear(6, 16))
    first.train()
    first.save_model("saved")
    second = EmbedsGRPOTrainer(
        "saved", policies.Reward(), policies.config(), embeds_rows(), prompt_encoder=nn.Linear(6, 16)
    )
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert set(tiny.trained_gradient(second)) == {"prompt_encoder.weight", "prompt_encoder.bias"}


@pytest.mark.parametrize("run_checks", [True, False])
@pytest.mark.parametrize(
    ("vectors", "message"),
    [(torch.ones(2, 5), "width 6"), (torch.full((2, 6), torch.nan), "NaN"), (torch.ones(96, 6), "context is 96")],
)
def test_unusable_vectors_are_named_by_their_row(vectors, message, run_checks):
    rows = embeds_rows()
    rows[2]["prompt_embeds"] = vectors
    with pytest.raises(DataError, match=f"Row 2 of train_dataset.*{message}"):
        trainer(tiny.lm(), nn.Linear(6, 16), rows=rows, accumulation=2, run_checks=run_checks).train()


@pytest.mark.parametrize("settings", [{"use_vllm": True}, {"arguments": {"rollout_func": print}}])
def test_what_would_lose_the_vectors_is_refused(settings):
    with pytest.raises(SettingError, match=r"use_vllm|rollout_func"):
        trainer(tiny.lm(), projector(), **settings)


def test_a_given_reference_needs_an_encoder_of_its_own():
    with pytest.raises(ModelError, match="PromptedLM"):
        trainer(tiny.lm(), projector(), beta=0.1, arguments={"ref_model": tiny.lm()})
    lm = tiny.lm().requires_grad_(False)
    grpo = trainer(lm, projector(), beta=0.1, arguments={"ref_model": PromptedLM(lm, nn.Linear(6, 16))})
    grpo.train()
    assert logged(grpo, "kl")[0] > 1e-3


def test_a_groups_vectors_go_through_the_language_model_once():
    (run := trainer(tiny.lm(), LinearProjector(6, 16))).train()
    assert logged(run, "tokens_saved")[0] > 0.4
