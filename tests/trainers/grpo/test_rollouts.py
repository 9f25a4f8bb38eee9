"""Rollouts of the user's own, tools, dynamic sampling, sampling in evaluation, and vLLM."""

from collections import Counter

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from trl import GRPOTrainer
from trl.trainer import grpo_trainer

from trainersmith import CustomGRPOTrainer, EmbedsGRPOTrainer, Term
from trainersmith.errors import ModelError, SettingError

import jobs
import policies
import tiny
from policies import logged, trainer

WITHIN_A_CYCLE = {"steps_per_generation": 2, "per_device_train_batch_size": 4, "max_steps": 4, "learning_rate": 0.1}


def assert_resumes_exactly(build):
    (whole := build(save_strategy="steps", save_steps=1, **WITHIN_A_CYCLE)).train()
    for step in 1, 2:
        (resumed := build(output_dir="resumed", **WITHIN_A_CYCLE)).train(f"out/checkpoint-{step}")
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


# ---- A dict from generate_completions ----


class TwoTurns(CustomGRPOTrainer):
    def generate_completions(self, model, batch):
        firsts = [[*ids[:-1], tiny.EOS] for ids in super().generate_completions(model, batch)]
        episodes = [[*ids, 7, 8, 9 + place] for place, ids in enumerate(firsts)]
        written = [[1] * len(ids) + [0, 0, 1] for ids in firsts]
        return {"completion_ids": episodes, "env_mask": written, "bonus": torch.rand(len(firsts))}


def with_bonus(outputs, batch):
    return Term(-outputs.log_probs * batch["bonus"][:, None], "token")


@pytest.mark.parametrize("loss", [None, with_bonus])
def test_an_episodes_other_entries_reach_the_rewards_and_the_loss(loss):
    own = trainer(tiny.lm(), TwoTurns, arguments={"loss": loss}, per_device_train_batch_size=4, accumulation=2)
    gradient, rows = tiny.trained_gradient(own), own.reward_funcs[0].rows
    factors = policies.advantages(rows) if loss is None else [row["bonus"] for row in rows]

    def objective(model):
        written = [policies.log_probs_alone(model, row)[torch.tensor(row["env_mask"]).bool()] for row in rows]
        return -torch.cat([factor * each for factor, each in zip(factors, written, strict=True)]).mean()

    assert all(row["ids"][-3:-1] == [7, 8] for row in rows)
    tiny.assert_same_gradient(gradient, tiny.gradient_of(objective, tiny.lm()))


def test_an_episodes_entries_survive_a_resume():
    assert_resumes_exactly(lambda **settings: trainer(tiny.lm(), TwoTurns, arguments={"loss": with_bonus}, **settings))


def test_entries_that_cannot_be_saved_are_sampled_again(caplog):
    class Odd(CustomGRPOTrainer):
        def generate_completions(self, model, batch):
            return {"completion_ids": (ids := super().generate_completions(model, batch)), "odd": [Odd] * len(ids)}

    trainer(tiny.lm(), Odd, save_strategy="steps", save_steps=1, **WITHIN_A_CYCLE).train()
    assert trainer(tiny.lm(), Odd, **WITHIN_A_CYCLE).train("out/checkpoint-1").global_step == 4
    assert "aren't saved" in caplog.text and "sampled again" in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"), [({"env_mask": [[1]] * 8}, "for 2 tokens"), ({"turns": 3}, "each of 8 rows")]
)
def test_an_entry_that_does_not_fit_is_named(entry, message):
    class Wrong(CustomGRPOTrainer):
        def generate_completions(self, model, batch):
            return {"completion_ids": [[5, 6]] * 8} | entry

    with pytest.raises(ModelError, match=message):
        trainer(tiny.lm(), Wrong).train()


# ---- Tools and environments ----

CHATS = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in ("abc", "def")]})


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


class Environment:
    def reset(self, **row):
        return " go"

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number


class OnlyForward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = tiny.lm()

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask).logits


def with_tools(model, cls, given, rows=CHATS, **settings):
    given = given | {"processing_class": policies.tool_tokenizer(), "reward_funcs": jobs.reward}
    settings |= {"max_completion_length": 30, "max_tool_calling_iterations": 2}
    return trainer(
        model, cls, rows, arguments=given, generation_kwargs={"eos_token_id": list(range(1, 24))}, **settings
    )


TOOLS = pytest.mark.parametrize(
    "given", [{"tools": [double]}, {"environment_factory": Environment}], ids=["tools", "environment"]
)


@TOOLS
@pytest.mark.parametrize(("model", "cls"), [(OnlyForward, CustomGRPOTrainer), (tiny.lm, EmbedsGRPOTrainer)])
def test_tools_work_for_a_module_with_only_forward_and_on_embeddings(model, cls, given):
    expected = tiny.trained_gradient(with_tools(tiny.lm(), CustomGRPOTrainer, given))
    gradient = tiny.trained_gradient(own := with_tools(model(), cls, given))
    tiny.assert_same_gradient({name.removeprefix("lm."): each for name, each in gradient.items()}, expected)
    assert logged(own, "tools/call_frequency")[0] > 0


@TOOLS
def test_a_turn_after_a_tool_follows_its_own_rows_vectors(given):
    seen = []

    class Noting(EmbedsGRPOTrainer):
        def generate_completions(self, model, batch):
            for vectors, embeds, mask in zip(
                batch["prompt_embeds"], batch["inputs_embeds"], batch["attention_mask"], strict=True
            ):
                expected = model.prompt_encoder(torch.as_tensor(vectors)[None])[0]
                torch.testing.assert_close(embeds[mask.bool()][: len(expected)], expected)
                seen.append(int(mask.sum()))
            return super().generate_completions(model, batch)

    rows = jobs.with_vectors(CHATS.to_list())
    with_tools(tiny.lm(), Noting, given | {"prompt_encoder": jobs.projector()}, rows).train()
    assert len(seen) > 8 and min(seen[8:]) > min(seen[:8])


# ---- Dynamic sampling ----

EASY_OR_NOT = [{"prompt": word, "is_easy": place % 3 > 0} for place, word in enumerate(jobs.WORDS)]


class Noted(policies.Reward):
    def __call__(self, is_easy, log_extra, **columns):
        rewards = super().__call__(is_easy=is_easy, log_extra=log_extra, **columns)
        log_extra("own prompt", columns["prompts"])
        return [1.0 if easy else reward for easy, reward in zip(is_easy, rewards, strict=True)]


def dynamic(cls=CustomGRPOTrainer, rows=EASY_OR_NOT, given=(), **settings):
    settings = {"dynamic_sampling_rounds": 5, "shuffle_dataset": False} | settings
    return trainer(tiny.lm(), cls, rows, arguments={"reward_funcs": Noted()} | dict(given), **settings)


def test_a_group_of_equal_rewards_is_replaced_by_that_of_a_new_prompt():
    gradient = tiny.trained_gradient(own := dynamic(beta=0.1, log_completions=True))
    sampled = own.reward_funcs[0].rows
    kept = [row for row in sampled if not row["is_easy"]][:8]

    tiny.assert_same_gradient(gradient, policies.policy_gradient(tiny.lm(), kept))
    assert set(Counter(row["prompt"] for row in sampled).values()) == {4}
    assert logged(own, "dynamic_sampling/replaced") == [0.5] and logged(own, "frac_reward_zero_std") == [0]
    table = Dataset.from_parquet("out/completions/completions_00001.parquet", cache_dir="cache")
    assert list(table["own prompt"]) == list(table["prompt"]) == [row["prompt"] for row in kept]


def test_dynamic_sampling_gives_up_after_its_rounds():
    own = dynamic(rows=[row | {"is_easy": True} for row in EASY_OR_NOT], dynamic_sampling_rounds=2)
    own.train()
    assert len(own.reward_funcs[0].rows) == 3 * 8 and logged(own, "dynamic_sampling/replaced") == [0]


def test_dynamic_sampling_resumes_exactly_with_the_replaced_rows():
    def build(**settings):
        return dynamic(
            EmbedsGRPOTrainer, jobs.with_vectors(EASY_OR_NOT), {"prompt_encoder": jobs.projector()}, **settings
        )

    assert_resumes_exactly(build)


@pytest.mark.parametrize(
    "given", [{"tools": [double]}, {"environment_factory": Environment}], ids=["tools", "environment"]
)
def test_dynamic_sampling_changes_nothing_where_no_group_is_flat(given):
    plain = tiny.trained_gradient(with_tools(tiny.lm(), CustomGRPOTrainer, given))
    own = with_tools(tiny.lm(), CustomGRPOTrainer, given, dynamic_sampling_rounds=2)
    tiny.assert_same_gradient(tiny.trained_gradient(own), plain)


def test_dynamic_sampling_refuses_a_stream():
    with pytest.raises(SettingError, match="a stream"):
        dynamic(rows=Dataset.from_list(EASY_OR_NOT).to_iterable_dataset()).train()


# ---- Evaluation ----


def test_evaluation_samples_with_its_own_settings_and_training_keeps_its_own():
    options = {"do_sample": False, "max_new_tokens": 2, "eos_token_id": tiny.EOS}
    own = trainer(tiny.lm(), eval_generation_kwargs=options, temperature=0.7)
    figures, rows = own.evaluate([{"prompt": "abc"}]), own.reward_funcs[0].rows
    greedy = own.model.generate(**tiny.tokenizer()("abc", return_tensors="pt"), **options)[0, 3:].tolist()
    assert [row["ids"] for row in rows] == [greedy] * 4 and figures["eval_logprob_gap"] < 1e-4
    torch.manual_seed(own.args.seed)
    tiny.assert_same_gradient(tiny.trained_gradient(own), tiny.trained_gradient(trainer(tiny.lm(), temperature=0.7)))
    with pytest.raises(SettingError, match="'greedy'"):
        trainer(tiny.lm(), eval_generation_kwargs={"greedy": True}).evaluate([{"prompt": "abc"}])


# ---- A run that can't learn ----


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"arguments": {"reward_funcs": lambda prompts, **_: [3.0] * len(prompts)}}, "the same reward, such as 3"),
        (
            {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 1]}},
            "truncated and masked",
        ),
    ],
)
def test_a_run_that_cannot_learn_says_so_once_after_ten_steps(settings, cause, caplog):
    trainer(policies.Recurrent(), max_steps=9, max_completion_length=1, **settings).train()
    assert "nothing to learn" not in caplog.text
    trainer(policies.Recurrent(), max_steps=12, max_completion_length=1, **settings).train()
    assert caplog.text.count("nothing to learn") == 1 and cause in caplog.text and "it wrote" in caplog.text


# ---- vLLM ----


class Engine:
    """Stands in for TRL's `VLLMGeneration`. Like vLLM, it has its own weights, and slightly other log-probabilities."""

    def __init__(self, model, generation_kwargs, **_):
        self.policy, self.weights, self.generation_kwargs = model, tiny.lm(num_hidden_layers=1), generation_kwargs
        self.draws, self.calls = torch.Generator().manual_seed(0), []

    def sync_weights(self):
        self.weights.load_state_dict(self.policy.state_dict())

    @torch.no_grad()
    def generate(self, prompts, images, num_generations, profiler):
        self.calls.append(self.generation_kwargs)
        completions, log_probs = [], []
        for place, prompt in enumerate(prompts):
            ids, own = [], []
            while len(ids) < 2 + place % 3:
                scores = self.weights(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1)
                ids.append(int(torch.multinomial(scores.exp(), 1, generator=self.draws)))
                own.append([scores[ids[-1]].item() + 0.02 * (place - 3)])
            completions.append(ids)
            log_probs.append(own)
        return prompts, completions, log_probs, None, None


@pytest.fixture
def with_vllm(monkeypatch):
    monkeypatch.setattr(grpo_trainer, "VLLMGeneration", Engine)
    rows = Dataset.from_dict({"prompt": ["abc", "def"]})

    def build(cls, model=None, loss=None, **settings):
        given = {"reward_funcs": jobs.reward, "eval_dataset": rows} | ({"loss": loss} if loss else {})
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "max_steps": 2, "learning_rate": 0.1}
        model = model or tiny.lm(num_hidden_layers=1)
        return trainer(model, cls, rows, arguments=given, generation_kwargs=None, **settings)

    return build


@pytest.mark.parametrize(
    ("loss_type", "mode"), [("dapo", "token_truncate"), ("dapo", "sequence_mask"), ("vespo", "token_mask")]
)
def test_vllm_trains_as_under_trl(with_vllm, mode, loss_type):
    settings = {
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_max": 1.05,
        "loss_type": loss_type,
    }
    expected = tiny.trained_gradient(with_vllm(GRPOTrainer, **settings))
    for loss in None, lambda outputs, batch: outputs.policy_loss:
        tiny.assert_same_gradient(
            tiny.trained_gradient(with_vllm(CustomGRPOTrainer, loss=loss, **settings)), expected, 1e-3
        )


def test_vllm_gets_the_settings_of_an_evaluation(with_vllm):
    own = with_vllm(CustomGRPOTrainer, eval_generation_kwargs={"temperature": 0})
    own.evaluate([{"prompt": "abc"}])
    own.train()
    assert [call.get("temperature") for call in own.vllm_generation.calls] == [0, None, None]


@pytest.mark.parametrize("how", ["load_model", "load_best_model_at_end"])
def test_vllm_gets_weights_that_are_loaded(with_vllm, how):
    class FirstIsBest(CustomGRPOTrainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_loss": self.state.global_step}

    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    own = with_vllm(FirstIsBest, **settings, load_best_model_at_end=how != "load_model")
    own.train()
    if how == "load_model":
        own.load_model("out/checkpoint-1")
    own.evaluate()
    torch.testing.assert_close(
        own.vllm_generation.weights.state_dict(), load_file("out/checkpoint-1/model.safetensors")
    )


def test_vllm_is_refused_for_a_wrapper(with_vllm):
    with pytest.raises(SettingError, match="use_vllm can't be used with this policy"):
        with_vllm(CustomGRPOTrainer, policies.Wrapper())
