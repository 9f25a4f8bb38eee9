"""The supervised trainers' evaluation and prediction."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput

from ..core.batches import count_rows
from ..core.loading.columns import (
    is_flat,
    without_row_count,
)
from ..core.model.engines import inside_forward
from ..core.objective.evaluation import Evaluation, Request
from ..core.objective.own_loss import NoLossError
from ..core.objective.predictions import refill
from ..core.signatures import overrides
from ..core.upstream.attributes import temporarily
from ..errors import DataError
from ..losses.base import Batch
from .hooked_batches import HookedBatchTrainer


class HookedEvaluationTrainer(HookedBatchTrainer):
    """Feeds each batch to an `Evaluation`, which adds up sums and counts and divides once."""

    # ---- The hooks ----

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        raise NotImplementedError

    def _one_pass(self, phase: str) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _new_evaluation(self, request: Request) -> Evaluation:
        return Evaluation(request)

    # ---- Evaluation ----

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate as `Trainer.evaluate` does. Each set of a dict gets the loss and the collator of its name."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        names = {f"{metric_key_prefix}_{name}": name for name in data} if isinstance(data, Mapping) else {}
        name = data if isinstance(data, str) else self._ours.evaluated_sets.get(metric_key_prefix)
        with (
            temporarily(self._ours, evaluated_sets=names),
            self._in_set(name if self._has_sets else None, trains=False),
        ):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._ours.evaluation = evaluation = self._begin_evaluation(metric_key_prefix, description == "Prediction")
        if not self.is_in_train:
            self._ours.checks_next_batch, self._ours.reductions = self._settings.run_checks, {}
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._ours.evaluation = None
        figures = dict(output.metrics or {})
        if self.compute_metrics is not None:
            figures |= evaluation.without_labels(self.compute_metrics, output, self.args.batch_eval_metrics)
        metrics = evaluation.figures(figures)
        self._ours.own_figures |= metrics.keys() - {*figures, *evaluation.chosen_figures}
        return output._replace(metrics=metrics)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        with self._one_pass("evaluation" if prediction_loss_only else "prediction"):
            return self._predict_batch(model, inputs, prediction_loss_only, ignore_keys)

    def _predict_batch(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Any, Any, Any]:
        evaluation = self._ours.evaluation or self._begin_evaluation("eval", is_prediction=True)
        loaded, counts = self._real_rows(inputs, training=False)
        if self._hands_over_collated() and not is_flat(loaded):
            # Only the override can read such a batch, so it is evaluated as upstream does it.
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        batch = evaluation.begin_batch(self._readable(loaded), counts)
        seed = self.args.seed + evaluation.batches * self.args.world_size + self.args.process_index
        batch = self._to_device(dict(self._with_prepare_batch(batch, seed)))
        given = self._to_device(without_row_count(loaded)) if self._hands_over_collated() else batch
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self._loss_if_any(model, given, evaluation)
            evaluation.add_outputs(model, outputs, batch)
            if prediction_loss_only:
                return loss, None, None
            if ignore_keys is None:
                ignore_keys = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", ["cache"])
            predictions, labels = evaluation.for_compute_metrics(outputs, batch, ignore_keys)
        rows = count_rows(batch)
        missing = max(count_rows(inputs) - rows, 0) if self.accelerator.num_processes > 1 else 0
        return loss, refill(predictions, rows, missing), refill(labels, rows, missing)

    def _readable(self, loaded: Batch) -> Batch:
        """A batch to evaluate, completed unless it is of a kind that only an override reads."""
        try:
            return self._complete_batch(loaded)
        except DataError:
            if not (overrides(self, "compute_loss") and self._hands_over_collated()):
                raise
            return loaded

    def _on_predicted(self, loss: Tensor | None) -> None:
        if self._ours.evaluation is not None:
            self._ours.evaluation.add_loss(loss)

    def _begin_evaluation(self, prefix: str, is_prediction: bool) -> Evaluation:
        names = self.label_names or ["labels"]
        chose_labels = bool(self.args.label_names) and names != ["labels"]
        return self._new_evaluation(Request(prefix, is_prediction, self._ours.metric_set, names, chose_labels))

    def _loss_if_any(self, model: nn.Module, batch: Batch, evaluation: Evaluation) -> tuple[Tensor | None, Any]:
        is_foreign = overrides(self, "compute_loss") or self.compute_loss_func is not None
        if not (overrides(self, "compute_loss") and self._hands_over_collated()) and not evaluation.can_score(
            self._readable(batch) if self._hands_over_collated() else batch
        ):
            return None, None
        count = self._count_labels([batch]) if is_foreign else None
        try:
            loss, outputs = self.compute_loss(model, dict(batch), return_outputs=True, num_items_in_batch=count)
        except (NoLossError, KeyError) as error:
            # Rows to predict often lack the targets that the loss reads.
            if isinstance(error, KeyError) and (not evaluation.request.is_prediction or error.args[0] in batch):
                raise
            return None, inside_forward(model, lambda module: (None, self.run_model(module, dict(batch))))[1]
        return loss.detach().mean(), outputs
