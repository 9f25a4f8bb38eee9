"""The safeguards in each trainer, on one process and with all the randomness that it can have."""

import copy
from copy import deepcopy

import pytest
import torch

import faulty
import jobs
import tiny


def lm_with_dropout(tied=False):
    return tiny.lm(tie_word_embeddings=tied, attention_dropout=0.2, num_hidden_layers=1)


every_job = pytest.mark.parametrize(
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


@every_job
def test_a_resumed_run_ends_with_the_same_bits(job):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "warmup_steps": 1}
    whole = job(lm_with_dropout, **settings)
    start = copy.deepcopy(whole.model.state_dict())
    whole.train()
    expected = whole.model.state_dict()
    assert any(not torch.equal(value, start[name]) for name, value in expected.items())
    for step in 2, 3:
        resumed = job(lm_with_dropout, output_dir="again", save_strategy="no", **settings)
        resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


@every_job
def test_a_step_with_a_nan_gradient_changes_nothing(job):
    trainer, states, hooks = job(lm_with_dropout, save_strategy="no", max_steps=3), [], []

    def poison():
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        hooks.extend(parameter.register_hook(lambda grad: grad * torch.nan) for parameter in trainable)

    for step in 1, 2:
        trainer.add_callback(
            faulty.on("on_step_end", step, lambda: states.append(deepcopy(trainer.model.state_dict())))
        )
    trainer.add_callback(faulty.on("on_step_end", 1, poison))
    trainer.add_callback(faulty.on("on_step_end", 2, lambda: [hook.remove() for hook in hooks]))
    trainer.train()
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert trainer.state.log_history[-1]["skipped_steps"] == 1
