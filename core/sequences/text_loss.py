"""The score-function estimator of a loss on generated text, with a leave-one-out baseline (Kool et al., 2019)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ...collators.columns import pad
from ...errors import LossError
from ...losses.base import Batch
from ...losses.language import row_weights
from ...losses.term import IGNORE_INDEX, Term
from ...models.boundary.randomness import seeded
from ..batches import count_rows
from ..devices import on_host, sent
from ..model.modes import evaluating, without_dropout
from ..prompting.openings import prompt_for
from ..prompting.prompt import Prompt
from ..sampling.generation import generate_within_context
from ..upstream.engine import shards_parameters, unwrap
from .base import TokenFormat

TextLoss = Callable[[list[str], list[str]], Sequence[float]]


def text_term(text_loss: TextLoss, tokens: TokenFormat, model: nn.Module, batch: Batch) -> Term:
    """A term whose value is each row's mean loss over its samples, and whose gradient is the estimator."""
    count, config = tokens.settings.num_samples, _sampling_config(tokens)
    groups = [row for row in range(count_rows(batch)) for _ in range(count)]
    with tokens.accelerator.autocast(), torch.no_grad(), evaluating(model), seeded(0, tokens.accelerator.device):
        prompts = prompt_for(unwrap(model), tokens.generation_inputs(model, batch)[1], config).take(groups)
    # Weights that autocast has cached without a graph would get no gradient in the pass that follows.
    torch.clear_autocast_cache()
    samples = _sample(tokens, model, prompts, config, groups)

    texts = tokens.prompt_texts(batch)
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


def _sampling_config(tokens: TokenFormat) -> GenerationConfig:
    return GenerationConfig(
        do_sample=True,
        top_k=0,
        temperature=tokens.settings.temperature,
        max_new_tokens=tokens.settings.max_sample_length,
        use_cache=True,
        **tokens.generation_defaults(),
    )


def _sample(
    tokens: TokenFormat, model: nn.Module, prompts: Prompt, config: GenerationConfig, groups: list[int]
) -> list[list[int]]:
    options = {"synced": shards_parameters(tokens.accelerator, tokens.model), "paths": tokens.scorer.paths}
    with tokens.accelerator.autocast():
        # The estimator needs draws from the model's own distribution: no top-p or penalty from its config.
        return generate_within_context(
            unwrap(model), prompts.inputs(), config, tokens.continues_prompt, groups, model_defaults=False, **options
        )


def _log_probs(
    tokens: TokenFormat, model: nn.Module, prompts: Prompt, samples: list[list[int]], groups: list[int]
) -> Tensor:
    """The log-probability of each whole sample, under the function that drew it."""
    labels = sent(pad([torch.tensor(sample) for sample in samples], IGNORE_INDEX), tokens.accelerator.device)
    inputs = prompts.scoring_inputs(unwrap(model), labels.clamp(min=0), on_host(labels) != IGNORE_INDEX)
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
