"""Each trainer resumes bit for bit on one process, with all the randomness that it can have."""

import pytest
import torch

import jobs
import tiny


def lm_with_dropout(tied=False):
    return tiny.lm(tie_word_embeddings=tied, attention_dropout=0.2)


@pytest.mark.parametrize(
    "job",
    [
        jobs.dropout,
        jobs.noisy_vae,
        jobs.sparse_autoencoder,
        jobs.quantized_autoencoder,
        jobs.causal_lm,
        jobs.encoder_decoder,
        jobs.text_loss,
        jobs.embeds,
        jobs.sampled_grpo,
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(job):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "warmup_steps": 1}
    start = job(lm_with_dropout).model.state_dict()
    whole = job(lm_with_dropout, **settings)
    whole.train()
    expected = whole.model.state_dict()
    assert any(not torch.equal(value, start[name]) for name, value in expected.items())
    for step in 2, 3:
        resumed = job(lm_with_dropout, output_dir="again", save_strategy="no", **settings)
        resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)
