"""Families that do more with a token than look it up. An untouched twin, given `input_ids`, says what is right."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

from trainersmith import EmbedsArguments, EmbedsCollator, EmbedsGRPOTrainer, EmbedsTrainer
from trainersmith.errors import ModelError, SettingError
from trainersmith.models import LinearProjector, PromptedLM

import families
import policies
import tiny

TOKENIZER = tiny.tokenizer()
ODD = ["gemma4_text", "gemma4", "gemma3n_text", "mvp", "deepseek_v4", "qwen4_exp_text"]


def rows():
    generator = torch.Generator().manual_seed(0)
    shapes = [("ab<embeds>c", 2, "de"), ("<embeds>fghi", 1, "j")]
    return [
        {"prompt": p, "prompt_embeds": torch.randn(n, 4, generator=generator), "completion": c} for p, n, c in shapes
    ]


def logits_alone(model, row, ids):
    """Pad tokens hold the vectors' places, and get other rows of the table."""
    before, after = (TOKENIZER(text)["input_ids"] for text in row["prompt"].split("<embeds>"))
    vectors = model.prompt_encoder(row["prompt_embeds"])
    tokens = torch.tensor([before + [tiny.PAD] * len(vectors) + after + ids])

    def fill(table, args, output):
        return torch.cat([output[:, : len(before)], vectors[None], output[:, len(before) + len(vectors) :]], dim=1)

    with model.lm.get_input_embeddings().register_forward_hook(fill):
        return model.lm(input_ids=tokens, use_cache=False).logits


def log_probs_alone(model, row):
    return policies.picked(logits_alone(model, row, row["ids"][:-1]), row["ids"])


def greedy_alone(model, row):
    ids = []
    while len(ids) < 3 and tiny.EOS not in ids:
        ids.append(int(logits_alone(model, row, ids)[0, -1].argmax()))
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def nll_gradient(model):
    data = [row | {"ids": TOKENIZER(row["completion"] + "<eos>")["input_ids"]} for row in rows()]
    return tiny.gradient_of(lambda twin: -torch.cat([log_probs_alone(twin, row) for row in data]).mean(), model)


def prompted(family):
    lm = families.build(family)
    for name, parameter in lm.named_parameters():
        if name.endswith("correct_output_scale"):  # At zero, as it starts, Gemma 3n ignores its per-layer inputs.
            nn.init.ones_(parameter)
    return PromptedLM(lm, LinearProjector(4, 32))


def supervised(model, cls=EmbedsTrainer, **settings):
    return cls(model, tiny.arguments(EmbedsArguments, **settings), train_dataset=rows(), processing_class=TOKENIZER)


@pytest.mark.parametrize("family", ODD)
def test_training_and_generation_read_the_text_around_vectors_as_tokens(family):
    model = prompted(family)
    expected, gradient = [greedy_alone(model, row) for row in rows()], nll_gradient(model)
    own = [model.generate(EmbedsCollator(TOKENIZER)([row]), max_new_tokens=3, do_sample=False)[0] for row in rows()]
    assert TOKENIZER.batch_decode(own, skip_special_tokens=True) == expected
    trainer = supervised(model)
    assert trainer.generate(rows(), max_new_tokens=3) == expected
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), gradient)


class Own(EmbedsTrainer):
    def embed_prompt(self, model, batch):
        table, prompts = model.lm.get_input_embeddings(), []
        for row in range(2):
            text = table(batch["prompt_ids"][row][batch["prompt_mask"][row].bool()])
            vectors = model.prompt_encoder(batch["prompt_embeds"][row][batch["prompt_embeds_mask"][row].bool()])
            place = batch["prompt_embeds_position"][row]
            prompts.append(torch.cat([text[:place], vectors, text[place:]]))
        return torch.stack(prompts), torch.ones(2, 5)


def test_an_override_an_adapter_on_the_table_and_checkpointing_change_nothing():
    model = prompted("gemma4_text")
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False, r=2)
    model.lm = peft.get_peft_model(model.lm, config)
    expected = nll_gradient(model)
    tiny.assert_same_gradient(tiny.trained_gradient(supervised(model, Own, activation_checkpointing=True)), expected)


def test_grpo_samples_and_scores_the_policy_and_the_reference_alike():
    model = prompted("gemma4_text")
    twin, trainer = copy.deepcopy(model), policies.trainer(model, EmbedsGRPOTrainer, rows(), beta=0.1)
    gradient = tiny.trained_gradient(trainer)
    tiny.assert_same_gradient(gradient, policies.policy_gradient(twin, trainer.reward_funcs[0].rows, log_probs_alone))
    assert max(policies.logged(trainer, "logprob_gap") + policies.logged(trainer, "kl")) < 1e-4


@pytest.mark.parametrize("family", ["gemma4_text", "falcon_h1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_gives_the_logits_of_the_ids_and_so_do_copies(family, dtype):
    model, ids = prompted(family).to(dtype), torch.arange(3, 23)[None]
    expected = model(ids).logits

    def logits(each):
        return each(inputs_embeds=each.get_input_embeddings()(ids)).logits

    assert torch.equal(logits(model), expected)
    model.save_pretrained("saved")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies += [PromptedLM.from_pretrained("saved")] if dtype == torch.float32 else []
    nn.init.zeros_(model.get_input_embeddings().weight)
    assert all(torch.equal(logits(each), expected) for each in copies)


def test_a_generate_that_refuses_embeddings_gives_the_beams_of_the_same_text():
    model, ids = prompted("gemma4"), torch.tensor([[3, 4, 5], [6, 7, 8]])
    options = {"num_beams": 3, "max_new_tokens": 3, "return_dict_in_generate": True}
    expected = model.generate(input_ids=ids, **options).sequences[:, 3:]
    assert torch.equal(model.generate(inputs_embeds=model.get_input_embeddings()(ids), **options).sequences, expected)


def test_a_second_table_that_starts_at_zero_trains():
    model = prompted("gemma3n_text")
    nn.init.zeros_(model.lm.model.embed_tokens_per_layer.weight)
    expected = nll_gradient(model)
    assert expected["lm.model.embed_tokens_per_layer.weight"].any()
    tiny.assert_same_gradient(tiny.trained_gradient(supervised(model)), expected)


@pytest.mark.parametrize(("error", "raised"), [(ZeroDivisionError, ModelError), (MemoryError, MemoryError)])
def test_a_probe_that_cannot_run_stops_and_is_tried_again(error, raised, monkeypatch):
    def fails(*_, **__):
        raise error

    model = prompted("mvp")
    expected = nll_gradient(model)
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(type(model.lm.model.decoder.layers[0]), "forward", fails)
        model.embed_prompt(EmbedsCollator(TOKENIZER)(rows()))
    tiny.assert_same_gradient(tiny.trained_gradient(supervised(model)), expected)


def test_what_cannot_be_made_right_is_refused():
    with pytest.raises(ModelError, match="CpmAntForCausalLM can't be prompted with vectors"):
        supervised(prompted("cpmant")).train()
    with pytest.raises(SettingError, match="neftune_noise_alpha"):
        supervised(prompted("gemma4_text"), neftune_noise_alpha=5.0).train()
