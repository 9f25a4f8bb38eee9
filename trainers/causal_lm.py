"""The trainer for decoder-only language models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..collators.columns import SIZES
from ..core.prompting.media import with_sizes
from ..core.sequences.base import TokenFormat
from ..core.sequences.causal import CausalFormat
from ..core.settings import ArgsWithDefaults
from ..losses.base import Batch
from .arguments import LanguageArguments
from .hooked_tokens import HookedTokenTrainer


@dataclass
class CausalLMArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `CausalLMTrainer`."""


class CausalLMTrainer(HookedTokenTrainer):
    """A `Trainer` for a decoder-only language model with a loss of your own. The default is the token mean of the NLL.

    In `loss_terms(outputs, batch)` or `loss=`, `outputs.log_probs[b, t]` is the log-probability of
    `batch["labels"][b, t]`, so there is nothing to shift. The transformers model inside your module runs without
    padding, and never holds the logits of a whole batch.
    """

    _settings = ArgsWithDefaults[LanguageArguments](CausalLMArguments)

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Score `batch["labels"]`. The result has `log_probs`, `entropy`, `logsumexp`, `map_logits` and `logits`."""
        if batch.get("fused_lm_head") is True:
            # TRL's trainers ask for a head of their own, which returns a loss and no logits.
            return super().run_model(model, batch)
        return self._token_format.score(model, batch, self._ours.checks_next_batch, not self._has_own_terms())

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size.

        Args:
            prompts: Strings, chats, or rows like the data set's.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        return self._token_format.generate(prompts, self._to_device, generation_kwargs)

    @property
    def _token_format(self) -> TokenFormat:
        return CausalFormat(*self._format_parts())

    def _real_rows(self, loaded: Any, training: bool) -> tuple[Batch, bool]:
        return super()._real_rows(with_sizes(loaded, self.model) if isinstance(loaded, Mapping) else loaded, training)

    def _complete_batch(self, batch: Any) -> Batch:
        completed = super()._complete_batch(batch)
        # A `compute_loss` written for `Trainer` hands every column to the model.
        return {name: value for name, value in completed.items() if name != SIZES or self._reads_all_columns()}
