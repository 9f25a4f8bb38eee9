import copy

import peft
import pytest
import torch
from datasets import Dataset
from torch import nn
from trl import GRPOConfig, GRPOTrainer

from trainersmith import CustomGRPOConfig, CustomGRPOTrainer
from trainersmith.errors import DataError, LossError, ModelError, SettingError

import policies
import tiny
from policies import PROMPTS, adapted, logged, trainer

POLICIES = {
    "llama with attention dropout": lambda: tiny.lm(attention_dropout=0.5),
    "gpt2 with dropout": lambda: tiny.lm("gpt2", resid_pdrop=0.3, embd_pdrop=0.3),
    "opt, whose layers read their mode": lambda: tiny.lm("opt", dropout=0.3, ffn_dim=16, word_embed_proj_dim=16),
    "forward only": policies.Recurrent,
    "wrapper with generate": policies.Wrapper,
    "wrapper that forwards attributes": policies.Forwarding,
    "altered subclass": policies.Biased,
    "t5": policies.t5,
    "lora": lambda: adapted(peft.LoraConfig, init_lora_weights=False, lora_dropout=0.5),
    "prompt tuning": lambda: adapted(peft.PromptTuningConfig, num_virtual_tokens=3),
    "prefix tuning": lambda: adapted(peft.PrefixTuningConfig, "gpt2", num_virtual_tokens=3),
}


@pytest.mark.parametrize("name", POLICIES)
def test_one_step_is_the_policy_gradient_of_each_row_alone(name):
    model = POLICIES[name]()
    before = copy.deepcopy(model)
    # Micro-batches of 6 split the groups of 4. Checkpointing is on, as it is by default.
    grpo = trainer(model, rows=None, per_device_train_batch_size=6, accumulation=2, temperature=0.7, beta=0.1)
    gradient = tiny.trained_gradient(grpo)
    rows = grpo.reward_funcs[0].rows
    assert len({len(row["ids"]) for row in rows}) > 1
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, rows, temperature=0.7))
    assert logged(grpo, "logprob_gap")[0] < 1e-4
    assert abs(logged(grpo, "kl")[0]) < 1e-6


@pytest.mark.parametrize("name", ["gpt2 with dropout", "forward only"])
def test_later_iterations_clip_against_the_old_policy_and_pull_towards_the_initial_one(name):
    model = POLICIES[name]()
    initial, expected = copy.deepcopy(model), copy.deepcopy(model)
    grpo = trainer(model, num_iterations=2, max_steps=4, beta=0.5, learning_rate=0.2, use_bias_correction_kl=False)
    grpo.train()

    clipped = 0
    for rows in (grpo.reward_funcs[0].rows[:8], grpo.reward_funcs[0].rows[8:]):
        old = [policies.log_probs_alone(expected, row).detach() for row in rows]
        for _ in range(2):
            total = 0
            for row, advantage, then in zip(rows, policies.advantages(rows), old, strict=True):
                now = policies.log_probs_alone(expected, row)
                ratio, behind = (now - then).exp(), policies.log_probs_alone(initial, row).detach() - now
                clipped += int(((ratio - 1).abs() > 0.2).sum())
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                total += (0.5 * (behind.exp() - behind - 1) - gain).sum()
            expected.zero_grad()
            (total / sum(len(row["ids"]) for row in rows)).backward()
            torch.optim.SGD(expected.parameters(), lr=0.2).step()
    assert clipped
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-4, rtol=0)
    assert max(logged(grpo, "logprob_gap")) < 1e-4


LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": loss_type} for loss_type in LOSS_TYPES),
        {"steps_per_generation": 4, "num_iterations": 1},
        {"entropy_coef": 0.1, "top_entropy_quantile": 0.5, "mask_truncated_completions": True},
        {"cast_lm_head_to_fp32": True},
        {"family": "mixtral", "router_aux_loss_coef": 0.1},
    ],
    ids=str,
)
def test_a_stock_model_trains_as_under_trl(settings):
    settings = {"per_device_train_batch_size": 4, "accumulation": 2, "num_iterations": 2, "max_steps": 2} | settings
    family, gradients = settings.pop("family", "llama"), []
    for cls in (GRPOTrainer, CustomGRPOTrainer):
        rows = Dataset.from_dict({"prompt": PROMPTS})
        model = tiny.lm(family, num_hidden_layers=1)
        model.generation_config.eos_token_id = policies.ENDS
        grpo = trainer(model, cls, rows, GRPOConfig, learning_rate=0.1, generation_kwargs=None, **settings)
        gradients.append(tiny.trained_gradient(grpo))
    tiny.assert_same_gradient(gradients[1], gradients[0], 1e-3)


def test_evaluation_scores_the_policy_against_its_reference():
    model = policies.Recurrent()
    reference = policies.Recurrent()
    grpo = trainer(model, beta=0.5, use_bias_correction_kl=False, arguments={"ref_model": reference})
    metrics = grpo.evaluate(PROMPTS[:2])
    rows = grpo.reward_funcs[0].rows
    behind = torch.cat([policies.log_probs_alone(reference, r) - policies.log_probs_alone(model, r) for r in rows])
    assert metrics["eval_kl"] == pytest.approx((behind.exp() - behind - 1).mean().item(), rel=1e-4)
    assert metrics["eval_reward"] == pytest.approx(sum(row["reward"] for row in rows) / 8)
    assert metrics["eval_logprob_gap"] < 1e-4


def tokens_embedded(monkeypatch, model):
    """The number of tokens in each call of the model that has gradients."""
    counts, embedding, weight = [], nn.functional.embedding, model.get_input_embeddings().weight

    def counting(ids, table, *args):
        if table is weight and torch.is_grad_enabled() and ids.numel() > 2:
            counts.append(ids.numel())
        return embedding(ids, table, *args)

    monkeypatch.setattr(nn.functional, "embedding", counting)
    return counts


@pytest.mark.parametrize("name", ["llama with attention dropout", "lora"])
def test_a_group_stays_together_and_its_prompt_runs_once(name, monkeypatch):
    model = POLICIES[name]()
    counts = tokens_embedded(monkeypatch, model)
    grpo = trainer(model, per_device_train_batch_size=4, accumulation=4)
    grpo.train()
    assert sum(counts) <= sum(map(len, PROMPTS)) + sum(len(row["ids"]) for row in grpo.reward_funcs[0].rows)


def test_the_plain_path_gives_the_same_step():
    fast, plain = (tiny.trained_gradient(trainer(tiny.lm("gpt2"), fast_path=on)) for on in (True, False))
    tiny.assert_same_gradient(fast, plain)


def test_activation_checkpointing_stays_on_without_dropout(monkeypatch):
    calls, silu = [], nn.functional.silu
    monkeypatch.setattr(
        nn.functional, "silu", lambda *args, **kw: calls.append(torch._C._current_graph_task_id()) or silu(*args, **kw)
    )
    trainer(tiny.lm()).train()
    assert sum(task >= 0 for task in calls) == 2  # Each layer ran again in the backward pass.


def test_dropout_stays_off_where_the_policy_checkpoints_itself():
    class Checkpointed(policies.Recurrent):
        def forward(self, input_ids, attention_mask):
            return torch.utils.checkpoint.checkpoint(super().forward, input_ids, use_reentrant=False)

    model = Checkpointed()
    before, grpo = copy.deepcopy(model), trainer(model)
    gradient = tiny.trained_gradient(grpo)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows))


@pytest.mark.parametrize("name", ["forward only", "wrapper with generate", "gpt2 with dropout"])
def test_the_policy_is_left_with_no_attribute_of_ours(name):
    model = POLICIES[name]()
    before = set(vars(model))
    trainer(model, save_strategy="steps", save_steps=1, activation_checkpointing=False).train()
    assert {name for name in vars(model).keys() - before if not name.startswith("_")} <= {"model_tags"}
    assert getattr(model, "config", None) == {"scale": 1.0} or name != "wrapper with generate"


def test_generate_completions_gets_the_columns_and_decides_the_tokens():
    class Scripted(CustomGRPOTrainer):
        def generate_completions(self, model, batch):
            assert batch["input_ids"][:, -1].ne(tiny.PAD).all() and not model.training
            assert batch["attention_mask"].sum(1).tolist() == [len(prompt) for prompt in batch["prompt"]]
            return [[first, 5 + row, tiny.EOS, tiny.PAD] for row, first in enumerate(batch["first"])]

    model = tiny.lm("gpt2")
    before = copy.deepcopy(model)
    grpo = trainer(model, Scripted, [{"prompt": prompt, "first": 3 + len(prompt)} for prompt in PROMPTS])
    gradient = tiny.trained_gradient(grpo)
    rows = grpo.reward_funcs[0].rows
    assert [row["ids"] for row in rows] == [[row["first"], 5 + i, tiny.EOS] for i, row in enumerate(rows)]
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, rows))
    assert not logged(grpo, "logprob_gap")


def test_a_generate_that_bypasses_the_forward_shows_as_a_gap(caplog):
    model = policies.Wrapper()
    model.config["scale"] = 3.0
    before, grpo = copy.deepcopy(model), trainer(model, max_steps=2)
    grpo.train()
    rows = grpo.reward_funcs[0].rows[:8]
    gaps = torch.cat([policies.log_probs_alone(before, r) - policies.log_probs_alone(before.lm, r) for r in rows])
    assert logged(grpo, "logprob_gap")[0] == pytest.approx(gaps.abs().mean().item(), rel=1e-3)
    assert sum("logprob_gap is" in message for message in caplog.messages) == 1


def test_a_temperature_in_generation_kwargs_is_also_the_one_scored_at():
    grpo = trainer(tiny.lm(), generation_kwargs={"temperature": 0.5})
    grpo.train()
    assert logged(grpo, "logprob_gap")[0] < 1e-4


def test_a_completion_ends_where_the_position_table_does():
    grpo = trainer(
        tiny.lm("gpt2", max_position_embeddings=13), rows=PROMPTS[:2], generation_kwargs={"min_new_tokens": 5}
    )
    grpo.train()
    assert {row["prompt"]: len(row["ids"]) for row in grpo.reward_funcs[0].rows} == {"hello there": 2, "hi": 5}


def test_it_runs_with_no_arguments_from_a_saved_model():
    tiny.lm().save_pretrained("tiny")
    tiny.tokenizer().save_pretrained("tiny")
    grpo = CustomGRPOTrainer("tiny", policies.Reward(), train_dataset=["hello"])
    assert "forward" not in vars(grpo.model) and grpo.args.bf16 == torch.cuda.is_available()
    grpo.train()
    assert grpo.state.global_step == 3


def test_peft_config_is_applied_to_a_plain_module():
    lora = peft.LoraConfig(target_modules=["head"], init_lora_weights=False)
    grpo = trainer(policies.Recurrent(), arguments={"peft_config": lora}, beta=0.1)
    before = copy.deepcopy(grpo.model)
    gradient = tiny.trained_gradient(grpo)
    assert len(gradient) == 2
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows))


def test_a_hand_built_encoder_decoder_trains():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.decoder = nn.Embedding(tiny.VOCAB, tiny.VOCAB), policies.Recurrent()

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            encoded = (self.embedding(input_ids) * attention_mask[..., None]).sum(1, keepdim=True)
            return self.decoder(decoder_input_ids)["logits"] + encoded / 4

    def log_probs(model, row):
        prompt = torch.tensor([tiny.tokenizer()(row["prompt"])["input_ids"]])
        return policies.picked(model.eval()(prompt, prompt > 0, torch.tensor([[2, *row["ids"][:-1]]])), row["ids"])

    model = Translator()
    before, grpo = copy.deepcopy(model), trainer(model, generation_kwargs={"decoder_start_token_id": 2})
    gradient = tiny.trained_gradient(grpo)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows, log_probs))


def test_bf16_autocast_reaches_sampling_and_scoring():
    model = tiny.lm()
    before, grpo = copy.deepcopy(model), trainer(model, bf16=True, beta=0.1)
    gradient = tiny.trained_gradient(grpo)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(before, grpo.reward_funcs[0].rows), 0.1)
    assert logged(grpo, "logprob_gap")[0] < 0.05 and logged(grpo, "kl")[0] < 1e-6


def test_a_module_that_is_no_policy_gets_one_error_with_all_that_it_lacks():
    with pytest.raises(ModelError, match=r"no `input_ids`.*no `attention_mask`.*processing_class.*returns logits"):
        CustomGRPOTrainer(nn.Linear(2, 2), policies.Reward(), train_dataset=PROMPTS)


@pytest.mark.parametrize("name", ["forward only", "altered subclass", "prefix tuning", "t5"])
def test_vllm_is_refused_for_a_policy_that_it_cannot_represent(name):
    with pytest.raises(SettingError, match="use_vllm can't be used with this policy"):
        trainer(POLICIES[name](), use_vllm=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["hi"], "has 1 prompts, but each round of generation takes 2"),
        ([], "has no rows"),
        ([{"prompt": "hi"}, {"text": "ho"}], "no `prompt` in row 1 of train_dataset"),
        (["hi", ""], "row 1 of train_dataset has no tokens"),
        (["hi", "a" * 96], "row 1 of train_dataset has 96 tokens"),
        (["hi", "what?"], "row 1 of train_dataset has the token id 44"),
        (["hi", 3], "Row 1 of the data set is a int"),
    ],
)
def test_unusable_data_is_named(rows, message):
    with pytest.raises(DataError, match=message):
        trainer(tiny.lm("gpt2", vocab_size=40), rows=rows).train()


def test_an_infinite_reward_is_named_with_its_row():
    def brevity(prompts, **_):
        return [float("-inf") if prompt == "what is it?" else 1.0 for prompt in prompts]

    with pytest.raises(LossError, match=r"'brevity' returned -inf for row 2 of train_dataset"):
        trainer(tiny.lm(), accumulation=2, arguments={"reward_funcs": [policies.Reward(), brevity]}).train()


def test_an_evaluation_batch_that_splits_a_group_is_named():
    with pytest.raises(SettingError, match="whole number of groups"):
        trainer(tiny.lm(), per_device_eval_batch_size=6).evaluate(PROMPTS)


def test_the_config_is_read_from_the_command_line():
    from transformers import HfArgumentParser

    words = ["--generate_returns_prompt", "false", "--no_fast_path", "--use_cpu"]
    (config,) = HfArgumentParser(CustomGRPOConfig).parse_args_into_dataclasses(words)
    assert (config.generate_returns_prompt, config.fast_path, config.bf16) == (False, False, False)
