"""A special token that the user's text or labels hold is not added again, and `Seq2SeqTrainer`'s arguments work."""

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from trainersmith import CausalLMTrainer, CustomGRPOTrainer, EmbedsTrainer, EncoderDecoderTrainer
from trainersmith.collators.text import without_special_tokens

import jobs
import policies
import swaps
import tiny

BOS, LANGUAGE = tiny.VOCAB, tiny.TOKENS.index("?")


def tokenizer(template="<bos> $A"):
    made = tiny.tokenizer()
    made.add_special_tokens({"bos_token": "<bos>"})
    special = [("<bos>", BOS), ("<eos>", tiny.EOS), ("?", LANGUAGE)]
    made.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=special)
    return made


def lm():
    return tiny.lm(vocab_size=BOS + 1)


def causal(row):
    return CausalLMTrainer(lm(), tiny.arguments(), None, [row], processing_class=tokenizer())


def embeds(row):
    rows = jobs.with_vectors([row])
    return EmbedsTrainer(
        lm(), tiny.arguments(), None, rows, processing_class=tokenizer(), prompt_encoder=jobs.projector()
    )


def grpo(row):
    rows = [{"prompt": row["prompt"]}] * 2
    return policies.trainer(lm(), CustomGRPOTrainer, rows, arguments={"processing_class": tokenizer()})


@pytest.mark.parametrize("build", [causal, embeds, grpo])
def test_a_prompt_trains_the_same_with_and_without_its_bos_and_eos(build):
    bare, marked = {"prompt": "abc", "completion": "de"}, {"prompt": "<bos>abc", "completion": "de<eos>"}
    tiny.assert_same_gradient(tiny.trained_gradient(build(marked)), tiny.trained_gradient(build(bare)))


def test_a_text_to_classify_loses_only_the_tokens_that_the_tokenizer_adds():
    assert without_special_tokens(tokenizer("<bos> $A <eos>"), "<bos>abc<eos>") == "abc"
    assert without_special_tokens(tokenizer(), "<bos>abc<eos>") == "abc<eos>"


@pytest.mark.parametrize("completion", ["de", "de<eos>", "de<eos>?"])
def test_a_target_that_ends_in_eos_and_a_language_gets_no_second_eos(completion):
    rows, made = [{"prompt": "abc", "completion": completion}], tokenizer("$A <eos> ?")
    trainer = EncoderDecoderTrainer(swaps.t5(), tiny.arguments(), None, rows, processing_class=made)
    expected = [*tiny.tokenizer()("de")["input_ids"], tiny.EOS, LANGUAGE]
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [expected]


@pytest.mark.parametrize("options", [{"max_new_tokens": 3}, {"max_length": 5, "num_beams": 2}])
def test_predict_takes_the_keywords_of_seq2seq_trainer(options):
    rows = [{"input_ids": [5, 6, 7, 1], "labels": [8, 1]}, {"input_ids": [9, 1], "labels": [4, 5, 1]}]

    def texts(cls):
        args, made = tiny.arguments(Seq2SeqTrainingArguments, predict_with_generate=True), tiny.tokenizer()
        torch.manual_seed(1)
        model = swaps.t5()
        model.generation_config.suppress_tokens = [tiny.PAD, tiny.EOS]
        trainer = cls(model, args, DataCollatorForSeq2Seq(made), processing_class=made)
        return made.batch_decode(trainer.predict(rows, **options).predictions, skip_special_tokens=True)

    assert texts(EncoderDecoderTrainer) == texts(Seq2SeqTrainer) != ["", ""]
