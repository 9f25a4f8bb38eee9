"""Which of a row's columns belong to its prompt, and how each reaches the model."""

import pytest
import torch
from torch import nn

from trainersmith import CausalLMArguments, CausalLMTrainer, EmbedsGRPOTrainer
from trainersmith.errors import DataError, ModelError

import multimodal
import policies
import tiny
from modalities import LLAVA, WHISPER, Sees, answered, check_grpo, grpo_trainer, supervised_trainer

TEXT = Sees(None, tiny.tokenizer(), "")


def ids_of(text):
    return tiny.tokenizer()(text)["input_ids"]


def greedy(logits_of, ids, count):
    new = []
    while len(new) < count and tiny.EOS not in new:
        new.append(int(logits_of(torch.tensor([ids + new]))[0, -1].argmax()))
    return tiny.tokenizer().decode(new, skip_special_tokens=True)


def generator(model, **settings):
    return CausalLMTrainer(model, tiny.arguments(CausalLMArguments, **settings), processing_class=tiny.tokenizer())


@pytest.mark.parametrize(
    "names", [("input_ids", "token_type_ids"), ("input_ids", "attention_mask", "position_ids"), ("position_ids",)]
)
def test_tokens_left_over_beside_a_prompt_are_not_read(names):
    rows = [{"prompt": each} | dict.fromkeys(names, [1] * (len(each) + 4)) for each in policies.PROMPTS]
    check_grpo(TEXT, tiny.lm("gpt2"), policies.log_probs_alone, rows=rows)


def test_a_supervised_rows_tokens_are_refused_as_a_prompt():
    rows = [LLAVA.prompt(None, row) for row in LLAVA.rows()[:2]]
    rows = [row | {"prompt": "what?", "labels": row["input_ids"]} for row in rows]
    with pytest.raises(DataError, match="hold the answer too"):
        grpo_trainer(LLAVA, multimodal.llava(), rows, accumulation=1).train()


def test_targets_are_for_the_rewards():
    class TakesTargets(policies.Recurrent):
        def forward(self, input_ids, attention_mask, targets=None):
            assert targets is None
            return super().forward(input_ids)

    rows = [{"prompt": each, "targets": [3, 4]} for each in policies.PROMPTS]
    check_grpo(TEXT, TakesTargets(), policies.log_probs_alone, rows=rows)


class Tagged(nn.Module):
    """Reads a bag of tags for the whole row, and a gain for each token."""

    def __init__(self):
        super().__init__()
        self.lm = tiny.lm()

    def forward(self, input_ids, attention_mask, tags, gain):
        table = self.lm.get_input_embeddings()
        embeds = table(input_ids) * gain[..., None] + 5 * table(tags).sum(1, keepdim=True)
        return self.lm(inputs_embeds=embeds, attention_mask=attention_mask).logits

    def on_row(self, row, ids):
        gain = row["gain"][: len(ids_of(row["prompt"]))]
        gain = torch.tensor([gain + gain[-1:] * (ids.shape[1] - len(gain))])
        return self(ids, torch.ones_like(ids), torch.tensor([row["tags"]]), gain)


def tagged_rows(prompts):
    """The longest prompt has as many tokens as a row has tags."""
    return [
        {"prompt": each, "tags": [5 + n, 9, 14, 7, 30], "gain": [1 + (place + n) % 3 / 2 for place in range(len(each))]}
        for n, each in enumerate(prompts)
    ]


@pytest.mark.parametrize("prompts", [["hello", "hi"], ["hello", "there"], ["hi", "abc"]])
def test_the_forward_says_which_columns_follow_the_tokens(prompts):
    model, rows = Tagged(), tagged_rows(prompts)
    expected = [greedy(lambda ids, row=row: model.on_row(row, ids), ids_of(row["prompt"]), 4) for row in rows]
    assert generator(model).generate(rows, max_new_tokens=4) == expected

    def twin(copy, row):
        return policies.picked(copy.on_row(row, torch.tensor([ids_of(row["prompt"]) + row["ids"][:-1]])), row["ids"])

    check_grpo(TEXT, Tagged(), twin, rows=rows, accumulation=1)


def test_a_column_for_each_token_is_cut_to_the_prompt():
    model = Tagged()
    rows = [row | {"completion": "ab", "gain": row["gain"] + [9.0] * 3} for row in tagged_rows(["hello", "hi"])]
    expected = [greedy(lambda ids, row=row: model.on_row(row, ids), ids_of(row["prompt"]), 4) for row in rows]
    predicted = generator(model, predict_with_generate=True, generation_max_length=4).predict(rows).predictions
    assert tiny.tokenizer().batch_decode(predicted, skip_special_tokens=True) == expected


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = tiny.lm()

    def forward(self, input_ids, attention_mask, position_ids=None, **kwargs):
        return self.lm(input_ids + kwargs.get("shift", torch.zeros(1, dtype=torch.long))[:, None]).logits


def test_an_own_generate_gets_what_the_forward_reads_from_its_keywords():
    class Own(Shifted):
        def generate(self, input_ids, **kwargs):
            shifted = input_ids + kwargs.pop("shift")[:, None]
            return self.lm.generate(shifted, **kwargs)[:, input_ids.shape[1] :]

    model = Own()
    rows = [{"prompt": "abc", "shift": shift, "serial": 7, "temperature": 0.0} for shift in (0, 5)]
    expected = [greedy(lambda ids: model.lm(ids).logits, [i + row["shift"] for i in ids_of("abc")], 4) for row in rows]
    assert generator(model).generate(rows, max_new_tokens=4) == expected

    Own.generate = lambda self, input_ids, generation_config: input_ids
    with pytest.raises(ModelError, match="'shift', but its generate"):
        generator(model).generate(rows)


def test_an_own_generate_needs_to_take_only_positions_that_are_no_count():
    class Own(Shifted):
        def generate(self, input_ids, generation_config):
            return self.lm.generate(input_ids, generation_config)

    model, row = Own(), {"input_ids": ids_of("abc"), "position_ids": [0, 1, 2]}
    expected = greedy(lambda ids: model.lm(ids).logits, row["input_ids"], 4)
    assert generator(model).generate([row], max_new_tokens=4) == [expected]
    with pytest.raises(ModelError, match="'position_ids', but its generate"):
        generator(model).generate([row | {"position_ids": [0, 5, 6]}])


def test_stop_strings_may_come_from_the_models_own_config():
    model = tiny.lm()
    whole = generator(model).generate(["hello"], max_new_tokens=6)[0]
    model.generation_config.stop_strings = [whole[1]]
    assert generator(model).generate(["hello"], max_new_tokens=6) == [whole[: whole.index(whole[1]) + 1]]

    model.generation_config.stop_strings = stops = list("abcdefghijklmnopqrstuvwxyz")
    trainer, _ = check_grpo(TEXT, model, policies.log_probs_alone, rows=[{"prompt": p} for p in policies.PROMPTS])
    texts = [row["completions"] for row in trainer.reward_funcs[0].rows]
    assert any(text[-1:] in stops for text in texts) and not any(set(text[:-1]) & set(stops) for text in texts)


# ---- What a processor makes ----


def test_a_hand_built_forward_gets_the_pictures_in_its_keywords():
    class HandBuilt(policies.Recurrent):
        def __init__(self):
            super().__init__()
            self.embedding, self.eye = nn.Embedding(tiny.VOCAB + 1, 16), nn.Linear(3 * 8 * 8, tiny.VOCAB)

        def forward(self, input_ids, **kwargs):
            logits = super().forward(input_ids)["logits"]
            return logits + self.eye(kwargs["pixel_values"].flatten(1))[:, None]

    check_grpo(LLAVA, HandBuilt(), rows=LLAVA.rows()[:2], accumulation=1)


def test_a_wrapper_that_would_leave_the_placeholders_empty_is_refused():
    class Blind(nn.Module):
        def __init__(self):
            super().__init__()
            self.vlm = multimodal.llava()

        def forward(self, input_ids, attention_mask):
            return self.vlm(input_ids=input_ids, attention_mask=attention_mask).logits

    supervised = supervised_trainer(LLAVA, Blind(), answered(LLAVA))
    for run in (supervised.train, lambda: supervised.generate(LLAVA.rows()), grpo_trainer(LLAVA, Blind()).train):
        with pytest.raises(ModelError, match=r"Blind\.forward doesn't take 'pixel_values'"):
            run()


@pytest.mark.parametrize("kind", [LLAVA, WHISPER], ids=["llava", "whisper"])
def test_ready_features_need_no_token_ids_beside_them(kind):
    rows, ready = kind.rows()[:2], []
    for number, row in enumerate(rows):
        inputs = kind.prompt(None, row)
        text = {"prompt": kind.processor.decode(inputs["input_ids"][0])} if kind is LLAVA else {}
        ready.append({name: inputs[name] for name in inputs.keys() & {"pixel_values", "input_features"}})
        ready[-1] |= text | {"number": number}

    def twin(copy, row):
        return kind.log_probs(copy, rows[row["number"]] | {"ids": row["ids"]})

    check_grpo(kind, kind.build(), twin, rows=ready, accumulation=1)


class Listener(nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.whisper = whisper

    def forward(self, input_features, decoder_input_ids):
        return self.whisper(input_features, decoder_input_ids=decoder_input_ids).logits


def test_a_wrapped_whisper_keeps_its_suppressed_tokens_and_its_context():
    model, rows = multimodal.whisper(max_target_positions=12), WHISPER.rows()
    model.generation_config.suppress_tokens += [*range(0, 26, 2), multimodal.WHISPER_IDS["<|endoftext|>"]]
    expected = WHISPER.processor.batch_decode([WHISPER.greedy(model, row, 9) for row in rows], skip_special_tokens=True)
    assert supervised_trainer(WHISPER, Listener(model), None).generate(rows, max_new_tokens=40) == expected


@pytest.mark.parametrize("wrap", [Listener, lambda model: model])
def test_whisper_hears_in_half_precision(wrap):
    model, rows = multimodal.whisper().bfloat16(), answered(WHISPER)
    expected = -torch.cat([WHISPER.supervised(multimodal.whisper(), row) for row in rows]).mean().item()
    trainer = supervised_trainer(WHISPER, wrap(model), rows)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=0.05)
    assert len(trainer.generate(rows, max_new_tokens=2)) == len(rows)
    trainer = grpo_trainer(WHISPER, wrap(model))
    assert any(value.any() for value in tiny.trained_gradient(trainer).values())


def test_models_that_see_or_hear_load_by_name_with_their_processor():
    for kind, folder in ((WHISPER, "whisper"), (LLAVA, "llava")):
        kind.build().save_pretrained(folder)
        kind.processor.save_pretrained(folder)
    unnamed = {"arguments": {"processing_class": None}}
    trainer = grpo_trainer(WHISPER, "whisper", **unnamed)
    actual, start = tiny.trained_gradient(trainer), type(trainer.model).from_pretrained("whisper")
    expected = policies.policy_gradient(start, trainer.reward_funcs[0].rows, WHISPER.log_probs)
    tiny.assert_same_gradient(actual, expected, 3e-4)

    trainer = grpo_trainer(LLAVA, "llava", cls=EmbedsGRPOTrainer, **unnamed)
    assert any(value.any() for name, value in tiny.trained_gradient(trainer).items() if "vision_tower" in name)
