"""The trainer for decoder-only language models."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from ..collators.columns import SIZES
from ..core.fast.paths import FastPaths
from ..core.fast.report import Status
from ..core.objective.evaluation import Evaluation, Request
from ..core.prompting.media import with_sizes
from ..core.scoring.scorer import Scorer
from ..core.sequences.base import WEIGHT_COLUMNS, Collator, TokenFormat, new_scorer
from ..core.sequences.causal import CausalFormat
from ..core.sequences.evaluation import TokenEvaluation
from ..core.settings import ArgsWithDefaults
from ..losses.base import Batch
from ..losses.term import IGNORE_INDEX, Terms
from .arguments import LanguageArguments
from .loss import LossTrainer

logger = logging.getLogger(__name__)


@dataclass
class CausalLMArguments(LanguageArguments):
    """`TrainingArguments` with the settings of `CausalLMTrainer`."""


class CausalLMTrainer(LossTrainer):
    """A `Trainer` for a decoder-only language model with a loss of your own. The default is the token mean of the NLL.

    In `loss_terms(outputs, batch)` or `loss=`, `outputs.log_probs[b, t]` is the log-probability of
    `batch["labels"][b, t]`, so there is nothing to shift. The transformers model inside your module runs without
    padding, and never holds the logits of a whole batch.
    """

    _settings = ArgsWithDefaults[LanguageArguments](CausalLMArguments)
    _token_labels: ClassVar[Literal["required", "optional"]] = "required"
    _extra_columns = WEIGHT_COLUMNS

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Score `batch["labels"]`. The result has `log_probs`, `entropy`, `logsumexp`, `map_logits` and `logits`."""
        return self._format.score(model, batch, check=self._checks_next_batch)

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size.

        Args:
            prompts: Strings, chats, or rows like the data set's.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        return self._format.generate(prompts, self._to_device, generation_kwargs)

    def fast_path_report(self) -> dict[str, Status]:
        """For each fast path, whether it was `on` when it was last needed, and if not, the `reason`."""
        return dict(self._scorer.paths.report.statuses)

    @property
    def _format(self) -> TokenFormat:
        return CausalFormat(*self._format_parts())

    def _format_parts(self) -> tuple[Any, Any, Any, Any, Any, Any]:
        return self.model, self.processing_class, self.data_collator, self._settings, self.accelerator, self._scorer

    @cached_property
    def _scorer(self) -> Scorer:
        return new_scorer(self._settings, self._is_sharded)

    @property
    def _fast_paths(self) -> FastPaths:
        return self._scorer.paths

    def _default_collator(self) -> Collator:
        return self._format.default_collator()

    def _real_rows(self, loaded: Any, training: bool) -> tuple[Batch, bool]:
        return super()._real_rows(with_sizes(loaded, self.model), training)

    def _complete_batch(self, batch: Any) -> Batch:
        completed = self._format.complete(batch)
        # A `compute_loss` written for `Trainer` hands every column to the model.
        return {name: value for name, value in completed.items() if name != SIZES or self._reads_all_columns()}

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        if self._checks_next_batch and isinstance(own := getattr(outputs, "loss", None), Tensor):
            nll = -outputs.log_probs.sum() / (batch["labels"] != IGNORE_INDEX).sum()
            if outputs.aux_loss is None and ((own.mean() - nll).abs() > 0.01 * nll):
                logger.warning(
                    "The model returns a loss that isn't the NLL, but CausalLMTrainer trains on the NLL. To train on "
                    "the model's own, pass loss=lambda outputs, batch: outputs.loss."
                )
        return self._format.default_terms(outputs, batch)

    def _new_evaluation(self, request: Request) -> Evaluation:
        return TokenEvaluation(request, self._format, self.state.global_step, self._token_labels == "required")
