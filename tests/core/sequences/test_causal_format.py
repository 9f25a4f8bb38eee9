import torch
from accelerate import Accelerator

from trainersmith import CausalLMArguments, CausalLMCollator
from trainersmith.core.scoring.scorer import Scorer
from trainersmith.core.sequences.causal import CausalFormat

import tiny


def test_rows_are_split_into_prompts_and_references_and_scored_as_the_model_scores_them():
    model, tokenizer = tiny.lm(), tiny.tokenizer()
    collator, settings = CausalLMCollator(tokenizer), tiny.arguments(CausalLMArguments)
    tokens = CausalFormat(model, tokenizer, collator, settings, Accelerator(cpu=True), Scorer())
    batch = tokens.complete(collator([{"prompt": "one", "completion": "two"}, {"prompt": "a", "completion": "b"}]))

    assert tokenizer.batch_decode(tokens.references(batch), skip_special_tokens=True) == ["two", "b"]
    nll = -tokens.score(model, batch).log_probs.sum() / (batch["labels"] != -100).sum()
    torch.testing.assert_close(nll, model(**batch).loss)
