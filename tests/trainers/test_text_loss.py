import itertools
from copy import deepcopy

import peft
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models
from torch import nn
from transformers import PreTrainedTokenizerFast

from trainersmith import Term, TextLossArguments, TextLossTrainer
from trainersmith.errors import LossError, SettingError

import tiny

TOKENIZER = tiny.tokenizer()
ROWS = [
    {"prompt": "abc", "completion": "de"},
    {"prompt": "a", "completion": "longer one"},
    {"prompt": "fg hi", "completion": "j"},
    {"prompt": "zz", "completion": "top"},
]


def trainer_for(model, text_loss, data=ROWS, settings=None, tokenizer=TOKENIZER, cls=TextLossTrainer, **kwargs):
    args = tiny.arguments(TextLossArguments, **({"max_sample_length": 3} | (settings or {})))
    return cls(
        model, args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, text_loss=text_loss, **kwargs
    )


def log_probs_by_hand(model, prompt, tokens, temperature=1.0):
    ids = torch.tensor([prompt + tokens])
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids))
    logits = getattr(output, "logits", output)[0, -len(tokens) - 1 : -1]
    return -F.cross_entropy(logits / temperature, torch.tensor(tokens), reduction="none")


class Recording:
    """A text loss that remembers its calls."""

    def __init__(self):
        self.calls = []

    def __call__(self, prompts, samples):
        losses = [sum(map(ord, sample)) % 7 + len(prompt) for prompt, sample in zip(prompts, samples, strict=True)]
        self.calls += zip(prompts, samples, losses, strict=True)
        return losses


class SeeingTokens(TextLossTrainer):
    """Keeps the special tokens in the text, so that a test can recover what was drawn."""

    @property
    def _token_format(self):
        tokens = super()._token_format
        tokens.decode = lambda rows: [TOKENIZER.decode(row) for row in rows]
        return tokens


class Bigram(nn.Module):
    def __init__(self, size=tiny.VOCAB):
        super().__init__()
        self.table = nn.Embedding(size, size)

    def forward(self, input_ids, attention_mask=None):
        return self.table(input_ids)


def lora():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False, lora_dropout=0.5
    )
    return peft.get_peft_model(tiny.lm(), config)


CASES = {
    "stock": (lambda: tiny.lm("gpt2"), {"nll_weight": 0.3}),
    "accumulated": (tiny.lm, {"rows": 3, "accumulation": 2, "temperature": 0.7, "num_samples": 3}),
    "plain path": (lambda: tiny.lm("gpt2"), {"fast_path": False}),
    "dropout": (lambda: tiny.lm(attention_dropout=0.5), {"nll_weight": 0.0, "activation_checkpointing": True}),
    "lora": (lora, {"nll_weight": 0.0}),
    "plain module": (Bigram, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_the_leave_one_out_estimate_beside_the_weighted_nll(case):
    build, settings = CASES[case]
    model, text_loss = build(), Recording()
    before = deepcopy(model).eval()
    trainer = trainer_for(model, text_loss, settings=settings, cls=SeeingTokens)
    actual = tiny.trained_gradient(trainer)
    count, temperature = settings.get("num_samples", 4), settings.get("temperature", 1.0)

    def ids(text):
        return TOKENIZER(text)["input_ids"]

    def objective(copy):
        total = 0
        for index, (prompt, sample, loss) in enumerate(text_loss.calls):
            others = [call[2] for i, call in enumerate(text_loss.calls) if call[0] == prompt and i != index]
            log_prob = log_probs_by_hand(copy, ids(prompt), ids(sample), temperature).sum()
            total += (loss - sum(others) / len(others)) * log_prob / len(text_loss.calls)
        own = [log_probs_by_hand(copy, ids(row["prompt"]), ids(row["completion"] + "<eos>")) for row in ROWS]
        return total - settings.get("nll_weight", 1.0) * torch.cat(own).mean()

    assert len(text_loss.calls) == count * len(ROWS)
    tiny.assert_same_gradient(actual, tiny.gradient_of(objective, before))
    mean = sum(call[2] for call in text_loss.calls) / len(text_loss.calls)
    assert trainer.state.log_history[0]["text_loss"] == pytest.approx(mean, rel=1e-4)


def test_the_estimate_averages_to_the_gradient_of_the_exact_expectation():
    backend = Tokenizer(models.BPE({"<eos>": 0, "a": 1, "b": 2, "c": 3}, merges=[]))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    model = tiny.lm(vocab_size=4, eos_token_id=0, pad_token_id=None, num_hidden_layers=1)
    # None of these may shape the samples.
    model.generation_config.update(do_sample=True, top_k=2, top_p=0.5, repetition_penalty=3.0, min_new_tokens=2)

    def loss_of(text):
        return 10 + text.count("a") - 2 * text.count("bc") + (not text)

    def expectation(copy):
        # Samples end at an EOS or after two tokens.
        outcomes = [[0], *map(list, itertools.product([1, 2, 3], [0, 1, 2, 3]))]
        losses = [loss_of(tokenizer.decode(tokens, skip_special_tokens=True)) for tokens in outcomes]
        return sum(
            loss * log_probs_by_hand(copy, [1, 3], t).sum().exp() for loss, t in zip(losses, outcomes, strict=True)
        )

    expected, value = tiny.gradient_of(expectation, model), expectation(model).item()
    settings = {"rows": 4000, "num_samples": 2, "max_sample_length": 2, "nll_weight": 0.0, "fast_path": False}
    trainer = trainer_for(
        model, lambda _, samples: map(loss_of, samples), [{"prompt": "ac"}] * 4000, settings, tokenizer
    )
    # With two samples a row, a baseline that included the sample itself would halve the gradient.
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected, tolerance=0.1)
    assert trainer.state.log_history[0]["text_loss"] == pytest.approx(value, abs=0.03)


def test_the_prompt_is_the_rows_own_or_the_opening_of_its_text():
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    data = [
        "abcdefghijklmnop",
        {"text": "abc"},
        {"prompt": "q", "completion": "long answer"},
        {"prompt": "bare"},
        {"messages": chat},
    ]
    trainer_for(tiny.lm(), text_loss := Recording(), data, {"prompt_length": 5}).train()
    assert {prompt for prompt, _, _ in text_loss.calls} == {"abcde", "ab", "q", "bare", "u:hi\na:"}


def test_only_the_rows_near_the_end_of_the_context_get_shorter_samples():
    model = tiny.lm("gpt2", max_position_embeddings=12)
    model.transformer.wte.weight.data[tiny.EOS] = 0  # far from the likeliest token, so samples run to their limit
    data = [{"prompt": "a" * 10}, {"prompt": "b"}, {"prompt": "c" * 8}]
    settings = {"max_sample_length": 6, "temperature": 0.3}
    trainer_for(model, text_loss := Recording(), data, settings, cls=SeeingTokens).train()
    lengths = {(len(prompt), len(TOKENIZER(sample)["input_ids"])) for prompt, sample, _ in text_loss.calls}
    assert lengths == {(10, 2), (1, 6), (8, 4)}


def test_evaluation_reports_the_mean_text_loss_beside_a_loss_of_ones_own():
    recording = Recording()

    class Own(TextLossTrainer):
        def text_loss(self, prompts, samples):
            return torch.tensor(recording(prompts, samples))

        def loss_terms(self, outputs, batch):
            return {"entropy": Term(outputs.entropy, per="token")}

    metrics = trainer_for(
        tiny.lm(), None, settings={"per_device_eval_batch_size": 3, "nll_weight": 0.5}, cls=Own
    ).evaluate()
    mean = sum(call[2] for call in recording.calls) / 16
    assert metrics["eval_text_loss"] == pytest.approx(mean)
    assert metrics["eval_loss"] == pytest.approx(mean + 0.5 * metrics["eval_entropy_loss"])


def test_bare_prompts_train_under_mixed_precision_and_have_no_perplexity():
    trainer = trainer_for(tiny.lm(), Recording(), [{"prompt": "ab"}, {"prompt": "c"}], {"bf16": True})
    assert all(gradient.any() for gradient in tiny.trained_gradient(trainer).values())
    assert "eval_perplexity" not in trainer.evaluate()


@pytest.mark.parametrize(
    ("text_loss", "message"),
    [
        (lambda prompts, samples: 1.0, "1.0 for 16 samples"),
        (lambda prompts, samples: [1.0], r"\[1.0\] for 16 samples"),
        (lambda prompts, samples: [None] * len(samples), "a number for each"),
        (
            lambda prompts, samples: [torch.inf if p == "zz" else 0 for p in prompts],
            "inf for the sample .* prompt 'zz'",
        ),
    ],
)
def test_an_unusable_text_loss_is_described(text_loss, message):
    with pytest.raises(LossError, match=message):
        trainer_for(tiny.lm(), text_loss).train()


def test_settings_that_would_train_nothing_are_refused():
    with pytest.raises(SettingError, match="text_loss="):
        trainer_for(tiny.lm(), None)
    with pytest.raises(SettingError, match="num_samples is 1"):
        trainer_for(tiny.lm(), Recording(), settings={"num_samples": 1})
    with pytest.raises(SettingError, match="processing_class"):
        trainer_for(tiny.lm(), Recording(), tokenizer=None)


def test_evaluations_repeat_their_draws_and_leave_trainings_alone():
    trainer, state = trainer_for(tiny.lm(), Recording()), torch.get_rng_state()
    losses = {trainer.evaluate()["eval_text_loss"] for _ in range(2)}
    assert len(losses) == 1
    assert torch.equal(torch.get_rng_state(), state)
