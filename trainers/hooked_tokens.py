"""What the trainers of decoder-only and of encoder-decoder language models share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

from torch import nn
from transformers.trainer_utils import PredictionOutput

from ..core.objective.evaluation import Evaluation, Request
from ..core.objective.own_loss import own_loss
from ..core.objective.step import next_tokens
from ..core.scoring.outputs import TokenOutputs
from ..core.scoring.pairs import PairOutputs
from ..core.sequences.base import WEIGHT_COLUMNS, Collator, TokenFormat
from ..core.sequences.evaluation import TokenEvaluation, describe_tokens
from ..core.upstream.attributes import temporarily
from ..losses.base import Batch
from ..losses.term import Term, Terms
from .loss import LossTrainer


class HookedTokenTrainer(LossTrainer):
    """Leaves all that depends on the kind of language model to `_token_format`."""

    _token_labels: ClassVar[Literal["required", "optional"]] = "required"
    _extra_columns = WEIGHT_COLUMNS
    _lower_is_better = ("perplexity",)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """As in `Seq2SeqTrainer`: with `predict_with_generate`, `gen_kwargs` are for `generate`."""
        with self._generating_with(gen_kwargs):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> PredictionOutput:
        """As in `Seq2SeqTrainer`: with `predict_with_generate`, `gen_kwargs` are for `generate`."""
        with self._generating_with(gen_kwargs):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        """As in `Seq2SeqTrainer`."""
        with self._generating_with(gen_kwargs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _generating_with(self, options: dict[str, Any]) -> AbstractContextManager[None]:
        """`Seq2SeqTrainer` keeps the keywords for `generate` in this attribute, which its subclasses set too."""
        return temporarily(self, _gen_kwargs=options) if options else nullcontext()

    def _generation_options(self) -> dict[str, Any]:
        return dict(getattr(self, "_gen_kwargs", {}))

    @property
    def _token_format(self) -> TokenFormat:
        raise NotImplementedError

    def _format_parts(self) -> tuple[Any, Any, Any, Any, Any, Any]:
        return self.model, self.processing_class, self.data_collator, self._settings, self.accelerator, self._scorer

    def _default_collator(self) -> Collator:
        return self._token_format.default_collator()

    def _complete_batch(self, batch: Any) -> Batch:
        return self._token_format.complete(batch)

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        if (own := own_loss(outputs)) is not None and not isinstance(outputs, TokenOutputs | PairOutputs):
            # The model was called as `Trainer` calls it, so its own loss is all that there is.
            self._learn_reduction(batch)
            return super()._default_terms(outputs, batch)
        if own is not None and isinstance(outputs, TokenOutputs) and self._token_labels == "required":
            self._learn_reduction(batch)
            self._require_known_reduction(batch)
            if self._reduction.per not in (None, "token", next_tokens):
                return {"nll": Term(-outputs.log_probs, "token", 0), "model": self._own_term({"loss": own}, batch)}
        return self._token_format.default_terms(outputs, batch)

    def _run_probe(self, model: nn.Module, rows: Batch) -> Any:
        return self._token_format.run_with_labels(model, rows)

    def _describe_step(self, batches: list[Batch]) -> dict[str, Any]:
        return describe_tokens(self._token_format, batches, self._ours.row_counts)

    def _new_evaluation(self, request: Request) -> Evaluation:
        return TokenEvaluation(
            request,
            self._token_format,
            self.state.global_step,
            self._token_labels == "required",
            self._generation_options,
        )
