"""The score-function estimator of a loss on generated text, with a leave-one-out baseline (Kool et al., 2019)."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...collators.columns import pad
from ...errors import LossError
from ...losses.base import Batch
from ...losses.language import row_weights
from ...losses.term import IGNORE_INDEX, Term
from ..modes import without_dropout
from ..sampling.generation import generate_within_context
from ..upstream.engine import shards_parameters, unwrap
from .causal import CausalFormat

TextLoss = Callable[[list[str], list[str]], Sequence[float]]


def text_term(text_loss: TextLoss, tokens: CausalFormat, model: nn.Module, batch: Batch) -> Term:
    """A term whose value is each row's mean loss over its samples, and whose gradient is the estimator."""
    count = tokens.settings.num_samples
    _, inputs = tokens.generation_inputs(model, batch)
    prompts = {name: values.repeat_interleave(count, dim=0) for name, values in inputs.items()}
    groups = [row for row in range(len(inputs["input_ids"])) for _ in range(count)]
    samples = _sample(tokens, model, prompts, groups)

    decoded = tokens.decode([prompt for prompt, _ in tokens.split_rows(batch)])
    given = batch.get("prompt", decoded)
    texts = [own if isinstance(own, str) else text for own, text in zip(given, decoded, strict=True)]
    losses = _checked(text_loss, [texts[row] for row in groups], tokens.decode(samples)).view(-1, count)
    values = losses.mean(dim=1).to(tokens.accelerator.device, torch.float32)
    if torch.is_grad_enabled():
        log_probs = _log_probs(tokens, model, prompts, samples, groups).view(-1, count)
        values = values + (leave_one_out(losses).to(log_probs) * (log_probs - log_probs.detach())).mean(dim=1)
    return Term(values, per=row_weights)


def leave_one_out(losses: Tensor) -> Tensor:
    """Each loss less the mean of the others in its row. That baseline doesn't depend on it, so it adds no bias."""
    count = losses.shape[1]
    return (losses - losses.mean(dim=1, keepdim=True)) * count / (count - 1)


def _sample(
    tokens: CausalFormat, model: nn.Module, prompts: Mapping[str, Tensor], groups: list[int]
) -> list[list[int]]:
    config = GenerationConfig(
        do_sample=True,
        top_k=0,
        temperature=tokens.settings.temperature,
        max_new_tokens=tokens.settings.max_sample_length,
        use_cache=True,
        **tokens.generation_defaults(),
    )
    synced = shards_parameters(tokens.accelerator, tokens.model)
    with tokens.accelerator.autocast():
        # The estimator needs draws from the model's own distribution: no top-p or penalty from its config.
        return generate_within_context(
            unwrap(model), prompts, config, True, groups, model_defaults=False, synced=synced, paths=tokens.scorer.paths
        )


def _log_probs(
    tokens: CausalFormat, model: nn.Module, prompts: Mapping[str, Tensor], samples: list[list[int]], groups: list[int]
) -> Tensor:
    """The log-probability of each whole sample, under the function that drew it."""
    labels = pad([torch.tensor(sample) for sample in samples], IGNORE_INDEX).to(tokens.accelerator.device)
    inputs = {
        "input_ids": torch.cat([prompts["input_ids"], labels.clamp(min=0)], dim=1),
        "attention_mask": torch.cat([prompts["attention_mask"], (labels != IGNORE_INDEX).long()], dim=1),
    }
    with without_dropout(model), tokens.accelerator.autocast():
        return tokens.scorer(model, inputs, labels, tokens.settings.temperature, groups).log_probs.sum(dim=1)


def _checked(text_loss: TextLoss, prompts: list[str], samples: list[str]) -> Tensor:
    result = text_loss(list(prompts), list(samples))
    try:
        losses = [float(loss) for loss in result]
    except (TypeError, ValueError, RuntimeError):
        losses = []
    if len(losses) != len(samples):
        raise LossError(f"text_loss returned {result!r:.80} for {len(samples)} samples. Return a number for each.")
    for prompt, sample, loss in zip(prompts, samples, losses, strict=True):
        if not math.isfinite(loss):
            raise LossError(
                f"text_loss returned {loss} for the sample {sample!r:.80} of the prompt {prompt!r:.80}. Return a "
                "finite number for any text, an empty one included."
            )
    return torch.tensor(losses, dtype=torch.float64)
