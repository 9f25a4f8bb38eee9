import torch
from transformers import GenerationConfig

from trainersmith.core.sampling.tokens import generate_tokens

import tiny


def test_a_row_counts_as_stopped_only_if_a_stop_string_ended_it():
    tokenizer, letters = tiny.tokenizer(), tuple("bcfghijlm")
    config = GenerationConfig(
        max_new_tokens=3, do_sample=True, top_k=0, stop_strings=list(letters), eos_token_id=[20, 21, 22, 23, 24]
    )
    completions = generate_tokens(tiny.lm(), {"input_ids": torch.randint(3, 9, (64, 2))}, config, tokenizer=tokenizer)
    expected = [text.endswith(letters) for text in tokenizer.batch_decode(completions.ids)]
    assert completions.stopped == expected
    assert len({(stopped, len(ids) == 3) for stopped, ids in zip(expected, completions.ids, strict=True)}) == 4
