"""The trainer for a loss on generated text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.trainer_utils import EvalLoopOutput

from ..collators.columns import pad
from ..core.modes import without_dropout
from ..core.randomness import seeded
from ..core.sampling.generation import generate_within_context
from ..core.upstream.engine import shards_parameters, unwrap
from ..errors import LossError, SettingError
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX, Term
from .arguments import setting, with_defaults
from .causal_lm import CausalLMArguments, CausalLMTrainer
from .signatures import extends

TextLoss = Callable[[list[str], list[str]], Sequence[float]]


@dataclass
class TextLossArguments(CausalLMArguments):
    """`TrainingArguments` with the settings of `TextLossTrainer`."""

    num_samples: int = setting(4, "Continuations to sample for each row. Each is compared with the others.")
    max_sample_length: int = setting(32, "The most tokens in a sample. Fewer where the context ends.")
    prompt_length: int = setting(16, "How many tokens of a plain text are its prompt. Never more than half of it.")
    temperature: float = setting(1.0, "The temperature at which the text loss is measured and lowered.")
    nll_weight: float = setting(1.0, "The weight of the NLL on the rows' own text, or of the loss that replaces it.")


class TextLossTrainer(CausalLMTrainer):
    """A `CausalLMTrainer` that also lowers a loss on the text that the model generates.

    Decoding has no gradient, so this samples continuations of each row's prompt and uses the score-function estimator
    with a leave-one-out baseline (Kool et al., 2019). It takes `LossTrainer`'s arguments, and this:

    Args:
        text_loss: A function from `(prompts, samples)` to one number for each sample. Or override the method.
    """

    @extends(CausalLMTrainer.__init__)
    def __init__(self, *args: Any, text_loss: TextLoss | None = None, **kwargs: Any) -> None:
        self._text_loss = text_loss
        if text_loss is None and not self._overrides("text_loss"):
            raise SettingError(
                "TextLossTrainer needs a loss. Pass text_loss=, or override text_loss(prompts, samples)."
            )
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise SettingError("compute_loss_func would replace the text loss. To replace the NLL, pass loss= instead.")
        if self._output_tokenizer() is None:
            raise SettingError("TextLossTrainer decodes its samples, so pass a tokenizer as processing_class.")
        for name, least in (("num_samples", 2), ("max_sample_length", 1), ("prompt_length", 1)):
            if getattr(self._settings, name) < least:
                raise SettingError(f"{name} is {getattr(self._settings, name)}, but must be at least {least}.")
        if not self._settings.temperature > 0:
            raise SettingError(f"temperature is {self._settings.temperature}, but samples differ only above 0.")

    def text_loss(self, prompts: list[str], samples: list[str]) -> Sequence[float]:
        """The loss of each sample: lower is better. `samples[i]` continues `prompts[i]`, and doesn't repeat it."""
        assert self._text_loss is not None
        return self._text_loss(prompts, samples)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        # The same draws at every evaluation, so that a change in the loss is the model's, and training's are untouched.
        with seeded(self.args.seed + self.args.process_index, self.args.device):
            return super().evaluation_loop(*args, **kwargs)

    @property
    def _settings(self) -> TextLossArguments:
        return with_defaults(self.args, TextLossArguments)

    def _reads_all_columns(self) -> bool:
        return True  # the `prompt` column tells a row's own prompt from plain text

    def _needs_supervision(self) -> bool:
        return False  # bare prompts train on the text loss alone

    def _opening_length(self, length: int) -> int:
        return min(self._settings.prompt_length, super()._opening_length(length))

    def _summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        # Bare prompts have no perplexity.
        return super()._summarise(means) if any(means.values()) else {}

    def _all_terms(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Term]:
        terms = super()._all_terms(model, outputs, batch)
        if "text" in terms:
            raise LossError("The name 'text' is taken by the text loss. Give your loss term another.")
        scaled = {name: term.scaled(self._settings.nll_weight) for name, term in terms.items()}
        return scaled | {"text": self._text_term(model, batch)}

    def _text_term(self, model: nn.Module, batch: Batch) -> Term:
        count = self._settings.num_samples
        _, inputs = self._generation_inputs(model, batch)
        prompts = {name: values.repeat_interleave(count, dim=0) for name, values in inputs.items()}
        groups = [row for row in range(len(inputs["input_ids"])) for _ in range(count)]
        samples = self._sample(model, prompts, groups)

        texts = self._prompt_texts(batch)
        losses = self._checked_losses([texts[row] for row in groups], self._decode(samples)).view(-1, count)
        values = losses.mean(dim=1).to(self.args.device, torch.float32)
        if torch.is_grad_enabled():
            log_probs = self._log_probs(model, prompts, samples, groups).view(-1, count)
            # The term's value stays the mean loss, and its gradient becomes the estimator.
            values = values + (leave_one_out(losses).to(log_probs) * (log_probs - log_probs.detach())).mean(dim=1)
        return Term(values, per="sample_weight" if "sample_weight" in batch else "example")

    def _sample(self, model: nn.Module, prompts: Mapping[str, Tensor], groups: list[int]) -> list[list[int]]:
        config = GenerationConfig(
            do_sample=True,
            top_k=0,
            temperature=self._settings.temperature,
            max_new_tokens=self._settings.max_sample_length,
            use_cache=True,
            **self._generation_defaults(),
        )
        with self.accelerator.autocast():
            # The estimator needs draws from the model's own distribution: no top-p or penalty from its config.
            return generate_within_context(
                unwrap(model), prompts, config, True, groups, model_defaults=False, synced=shards_parameters(self)
            )

    def _log_probs(
        self, model: nn.Module, prompts: Mapping[str, Tensor], samples: list[list[int]], groups: list[int]
    ) -> Tensor:
        """The log-probability of each whole sample, under the function that drew it."""
        labels = pad([torch.tensor(sample) for sample in samples], IGNORE_INDEX).to(self.args.device)
        inputs = {
            "input_ids": torch.cat([prompts["input_ids"], labels.clamp(min=0)], dim=1),
            "attention_mask": torch.cat([prompts["attention_mask"], (labels != IGNORE_INDEX).long()], dim=1),
        }
        with without_dropout(model), self.accelerator.autocast():
            return self._scorer(model, inputs, labels, self._settings.temperature, groups).log_probs.sum(dim=1)

    def _prompt_texts(self, batch: Batch) -> list[str]:
        decoded = self._decode([prompt for prompt, _ in self._split_rows(batch)])
        given = batch.get("prompt", decoded)
        return [own if isinstance(own, str) else text for own, text in zip(given, decoded, strict=True)]

    def _checked_losses(self, prompts: list[str], samples: list[str]) -> Tensor:
        result = self.text_loss(list(prompts), list(samples))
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


def leave_one_out(losses: Tensor) -> Tensor:
    """Each loss less the mean of the others in its row. That baseline doesn't depend on it, so it adds no bias."""
    count = losses.shape[1]
    return (losses - losses.mean(dim=1, keepdim=True)) * count / (count - 1)
