"""The trainer for any module and any loss."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, SequenceFeatureExtractor, TrainerCallback, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction

from ..collators.tensor import TensorCollator
from ..core.batches import call_forward, count_rows, forward_arguments, forward_parameters
from ..core.checks.model import check_model as check_model
from ..core.checks.vocabulary import largest_table
from ..core.loading.repeats import data_parallel_size, without_repeats
from ..core.objective.evaluation import Evaluation, TermLog
from ..core.objective.predictions import per_row, refill
from ..core.objective.step import Window, denominator, next_tokens
from ..core.objective.terms import (
    SOLE_TERM,
    NoLossError,
    has_token_labels,
    mean_as_term,
    own_loss,
    require_gradients,
    term_logs,
    weighted_sum,
)
from ..core.upstream.engine import inside_forward, unwrap
from ..errors import SettingError
from ..losses.base import Batch, LossFunction, named_terms
from ..losses.term import Per, Term, Terms
from ..metrics.adapters import MetricSet
from ..metrics.tally import Sums
from .loading import WindowTrainer

logger = logging.getLogger(__name__)


class LossTrainer(WindowTrainer):
    """A `Trainer` for any `nn.Module` and any loss, exact however a step's rows are split.

    It takes `Trainer`'s arguments, and these:

    Args:
        loss: A function from `(outputs, batch)` to a `Term`, a tensor or a dict of them. Or override `loss_terms`.
            With neither, the model's own loss is used.
        metrics: `evaluate` modules or their names, and torchmetrics objects: one, a list, or a dict that names them.
            They are fed batch by batch.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[Any], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        loss: LossFunction | None = None,
        metrics: Any = None,
    ) -> None:
        self.loss = loss
        if compute_loss_func is not None and self._has_own_terms():
            raise SettingError("compute_loss_func can't be combined with loss= or loss_terms. Keep one of them.")
        self._metric_set = MetricSet(metrics)
        self._term_log = TermLog()
        self._evaluation: Evaluation | None = None
        self._step: tuple[Window, bool] | None = None
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        if data_collator is None:
            self.data_collator = self._default_collator()
        if self.label_smoother is not None and self._has_own_terms():
            logger.warning("label_smoothing_factor applies to the default loss only. Smooth the labels in your loss.")
        if self._overrides("compute_loss") and self.args.gradient_accumulation_steps > 1:
            logger.warning(
                f"{type(self).__name__} overrides compute_loss, which sees one micro-batch at a time, so a mean taken "
                "there is exact under gradient accumulation only if every micro-batch counts the same. Override "
                "loss_terms instead to get the exact gradient."
            )

    # ---- What users override ----

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model with the columns that its `forward` accepts. `loss_terms` receives the result."""
        if not self._has_own_terms() and self.model_accepts_loss_kwargs and has_token_labels(batch):
            # With this batch's own count, the model returns a mean whether it uses the count or not.
            count = torch.as_tensor(denominator(self._own_loss_per(batch), batch)).clamp(min=1)
            if not isinstance(model, nn.DataParallel):
                batch = {**batch, "num_items_in_batch": count}
        return call_forward(model, batch)

    def loss_terms(self, outputs: Any, batch: Batch) -> Terms:
        """The unreduced loss: a `Term`, a tensor, or a dict that names several."""
        return self._default_terms(outputs, batch) if self.loss is None else self.loss(outputs, batch)

    # ---- What the other trainers override ----

    def _default_collator(self) -> Callable[[Any], Any]:
        if isinstance(self.processing_class, SequenceFeatureExtractor):
            return self.data_collator
        double = any(parameter.dtype == torch.float64 for parameter in self.model.parameters())
        first_input = list(forward_parameters(self.model))[:1]
        collator = TensorCollator(columns=[*first_input, "labels"], dtype=torch.float64 if double else None)
        if isinstance(tokenizer := self.processing_class, PreTrainedTokenizerBase):
            collator.pad_token_id = tokenizer.pad_token_id or 0
            collator.padding_side = "left" if tokenizer.padding_side == "left" else "right"
        return collator

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        """The loss when none is given."""
        if self.label_smoother is not None and "labels" in batch:
            logits = per_row(outputs, count_rows(batch))
            logits = logits[0] if isinstance(logits, tuple) else logits
            loss = self.label_smoother([logits], batch["labels"], shift_labels=self._loss_shifts_labels)
        elif (loss := own_loss(outputs)) is None:
            raise NoLossError(
                f"{type(unwrap(self.model)).__name__} returned no loss for the columns {', '.join(map(repr, batch))}. "
                "Pass loss=, override loss_terms, or give the model its labels."
            )
        if self.args.n_gpu > 1:
            loss = loss.mean()
        return mean_as_term(loss, self._own_loss_per(batch), batch) if loss.ndim == 0 else loss

    def _all_terms(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Term]:
        """The terms of `loss_terms`, and any that the trainer itself adds."""
        return named_terms(self.loss_terms(outputs, batch), SOLE_TERM)

    def _predictions(self, outputs: Any, batch: Batch, ignore_keys: list[str]) -> tuple[Any, Any]:
        """What `predict` and `compute_metrics` receive: predictions and labels, with a row for each example."""
        names = self.label_names or ["labels"]
        rows = count_rows(batch)
        labels = per_row([batch[name] for name in names], rows) if all(name in batch for name in names) else None
        return per_row(outputs, rows, ignore_keys), labels

    def _metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        """What `metrics=` is fed: predictions and references, as tensors or lists."""
        predictions, labels = self._predictions(outputs, batch, [])
        return None if labels is None else (predictions[0] if isinstance(predictions, tuple) else predictions, labels)

    def _measure(self, outputs: Any, batch: Batch) -> Sums:
        """This batch's sums and counts for the built-in metrics. Like the loss, it runs inside the engine."""
        return {}

    def _summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        """The built-in metrics, from the means of what `_measure` gave."""
        return {name: float(mean) for name, mean in means.items()}

    # ---- The loss ----

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        counts = not self._is_filler(inputs)
        if self._window is not None and (not counts or any(inputs is batch for batch in self._window.batches)):
            self._step = (self._window, counts)
            self._term_log.follow(self._window)
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._step = None

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This micro-batch's share of the step's objective. Outside a training step, the batch's own objective."""
        if self.compute_loss_func is not None:
            loss, outputs = self._loss_from_func(model, inputs, num_items_in_batch)
        else:
            loss, outputs = inside_forward(model, lambda module: self._objective(module, inputs))
            micro_batches = 1 if self._step is None else self.current_gradient_accumulation_steps
            if micro_batches > 1 and not self._upstream_expects_share(num_items_in_batch):
                loss = loss * micro_batches
        return (loss, outputs) if return_outputs else loss

    def _objective(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
        batch = dict(batch) if self._step or self._evaluation else dict(self._complete_batch(batch))
        try:
            outputs = self.run_model(model, batch)
        except IndexError:
            self._check_vocabulary(batch, largest_table(model))
            raise
        terms = self._all_terms(model, outputs, batch)
        window, counts = self._step or (Window([batch], lambda count: count), True)
        shares = window.shares(terms, batch, counts)
        weights = {name: term.weight_at(self.state) for name, term in terms.items()}
        if self._step is not None and self._safety.run_checks:
            require_gradients(shares, weights)
        loss = weighted_sum(shares, weights)
        if self._evaluation is not None:
            self._evaluation.add_terms(terms, weights, batch, loss)
            self._evaluation.add_sums(self._measure(outputs, batch))
        return loss, outputs

    def _loss_from_func(self, model: nn.Module, batch: Batch, num_items_in_batch: Any) -> tuple[Tensor, Any]:
        inputs = forward_arguments(model, batch) | ({"labels": batch["labels"]} if "labels" in batch else {})
        if self._evaluation is None:
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (loss if self._step is None or self._step[1] else loss * 0), outputs
        # Evaluation divides once, at the end, so the function gets this batch's own count.
        per = self._own_loss_per(batch)
        count = None if num_items_in_batch is None else torch.as_tensor(denominator(per, batch)).clamp(min=1)
        loss, outputs = super().compute_loss(model, inputs, True, count)
        if count is not None and self.args.average_tokens_across_devices:
            loss = loss / data_parallel_size(self)
        self._evaluation.add_terms({SOLE_TERM: mean_as_term(loss.mean(), per, batch)}, {SOLE_TERM: 1.0}, batch, loss)
        return loss, outputs

    def _upstream_expects_share(self, num_items_in_batch: Any) -> bool:
        """Whether `training_step` uses the loss as it is. Otherwise it divides by the number of micro-batches."""
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        return bool(self.model_accepts_loss_kwargs and num_items_in_batch is not None)

    def _own_loss_per(self, batch: Batch) -> Per:
        """What the loss of the model, of the label smoother or of `compute_loss_func` is a mean over."""
        stock = type(unwrap(self.model)).__module__.startswith(("transformers.", "peft."))
        by_label = self.model_accepts_loss_kwargs or stock or self.label_smoother or self.compute_loss_func
        if not (by_label and has_token_labels(batch)):
            return "example"
        return next_tokens if self._loss_shifts_labels else "token"

    def _overrides(self, method: str) -> bool:
        """Whether the user's subclass, rather than one of ours, defines `method`."""
        return not getattr(self, method).__module__.startswith("trainersmith.")

    def _has_own_terms(self) -> bool:
        return self.loss is not None or self._overrides("loss_terms")

    def _reads_all_columns(self) -> bool:
        if self._has_own_terms() or self._overrides("run_model"):
            return True
        # A `compute_loss` written for `Trainer` calls `model(**inputs)`, and the model's own loss needs no more.
        return not self._overrides("compute_loss") and type(self)._default_terms is not LossTrainer._default_terms

    def _non_finite_cause(self) -> str:
        if self._window is None:
            return ""
        self._window.skipped = True
        return self._window.non_finite_cause()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(term_logs(self._term_log.drain()))
        super().log(logs, start_time)

    # ---- Evaluation ----

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._evaluation = evaluation = Evaluation(needs_loss=description != "Prediction")
        self._metric_set.reset()
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._evaluation = None
        built_in = self._summarise(means) if (means := evaluation.sums.means()) else {}
        extra = built_in | (self._metric_set.compute() if evaluation.fed_metrics else {})
        prefixed = {f"{metric_key_prefix}_{name}": value for name, value in extra.items()}
        # `compute_metrics` wins over a built-in metric of the same name.
        return output._replace(metrics=prefixed | (output.metrics or {}) | evaluation.losses(f"{metric_key_prefix}_"))

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        batch, counts = without_repeats(self, inputs, self.args.eval_batch_size)
        batch = self._prepare_inputs(dict(self._complete_batch(batch)))
        evaluation = self._evaluation or Evaluation(needs_loss=False)
        evaluation.counts = counts
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self._loss_if_any(model, batch, evaluation)
            if self._metric_set and (pair := self._metric_inputs(outputs, batch)) is not None:
                evaluation.feed(self._metric_set, pair)
            if prediction_loss_only:
                return loss, None, None
            if ignore_keys is None:
                ignore_keys = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", [])
            predictions, labels = self._predictions(outputs, batch, ignore_keys)
        return loss, refill(predictions, count_rows(inputs)), refill(labels, count_rows(inputs))

    def _loss_if_any(self, model: nn.Module, batch: Batch, evaluation: Evaluation) -> tuple[Tensor | None, Any]:
        foreign = self._overrides("compute_loss") or self.compute_loss_func is not None
        count = self._get_num_items_in_batch([batch], self.args.device) if foreign else None
        try:
            loss, outputs = self.compute_loss(model, dict(batch), return_outputs=True, num_items_in_batch=count)
        except (NoLossError, KeyError) as error:
            # Rows to predict often lack the targets that the loss reads.
            if isinstance(error, KeyError) and (evaluation.needs_loss or error.args[0] in batch):
                raise
            return None, inside_forward(model, lambda module: (None, self.run_model(module, dict(batch))))[1]
        evaluation.add_returned(loss, batch)
        return loss.detach().mean(), outputs
