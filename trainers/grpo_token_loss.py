"""TRL's loss for each token, which it reduces before it returns. A test holds this to TRL's for every setting."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.rollouts.cycle import MicroBatch


def token_losses(trainer: Any, batch: MicroBatch, log_probs: Tensor, entropy: Tensor | None) -> Tensor:
    """The policy's surrogate loss and its KL penalty, under the settings of `trainer`, which is a `GRPOTrainer`."""
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    advantages = batch["advantages"].view(len(mask), -1)
    old = batch.get("old_per_token_logps", log_probs.detach())
    sampled, change = batch.get("sampling_per_token_logps", old), log_probs - old
    corrects = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    correction = _sampler_correction(trainer, ((old - sampled) * mask).nan_to_num(0)) if corrects else None

    if trainer.loss_type == "vespo":
        kept = mask if correction is None else mask * (correction > 0)
        shape = {
            name: getattr(trainer.args, f"vespo_{name}") for name in ("k_pos", "lambda_pos", "k_neg", "lambda_neg")
        }
        gains = trainer.get_gamma_weights(advantages, change, kept, correction, **shape) * advantages * log_probs * kept
    else:
        by_row = trainer.importance_sampling_level == "sequence"
        ratio = ((change * mask).sum(1, True) / mask.sum(1, True).clamp(min=1) if by_row else change).exp()
        gains = _surrogate(trainer, ratio, advantages, log_probs) * (1 if correction is None else correction)

    if (threshold := trainer.off_policy_mask_threshold) is not None:
        gains = gains * trainer.get_off_policy_mask(advantages, log_probs, sampled, mask, threshold)
    if trainer.top_entropy_quantile < 1:
        gains = gains * trainer.get_high_entropy_mask(entropy, mask, 1 - trainer.top_entropy_quantile)
    if not trainer.beta:
        return -gains.expand_as(log_probs)  # type: ignore[no-any-return]
    gap = batch["ref_per_token_logps"] - log_probs
    divergence = (gap.exp() - gap - 1) * (change.exp() if trainer.args.use_bias_correction_kl else 1)
    return trainer.beta * divergence - gains  # type: ignore[no-any-return]


def _surrogate(trainer: Any, ratio: Tensor, advantages: Tensor, log_probs: Tensor) -> Tensor:
    args = trainer.args
    if trainer.loss_type == "cispo":
        return ratio.detach().clamp(max=trainer.epsilon_high) * advantages * log_probs
    if trainer.loss_type == "sapo":
        sharpness = torch.where(advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
        return 4 / sharpness * (sharpness * (ratio - 1)).sigmoid() * advantages
    clipped = ratio.clamp(1 - trainer.epsilon_low, 1 + trainer.epsilon_high)
    capped = ratio if args.delta is None else ratio.clamp(max=args.delta)
    return torch.minimum(capped * advantages, clipped * advantages)


def _sampler_correction(trainer: Any, gaps: Tensor) -> Tensor:
    """The importance weight that makes up for vLLM's slightly different probabilities."""
    level, action = trainer.vllm_importance_sampling_mode.split("_")
    ratio = (gaps.sum(1, True) if level == "sequence" else gaps).exp()
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    within = ratio.clamp(-math.inf if low is None else low, math.inf if high is None else high)
    return within if action == "truncate" else ratio.where(within == ratio, 0)
