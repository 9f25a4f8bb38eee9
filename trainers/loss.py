"""The trainer for any module and any loss."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, SequenceFeatureExtractor, Trainer
from transformers.trainer_pt_utils import LabelSmoother

from ..core.batches import count_rows
from ..core.checks.model import check_model as check_model
from ..core.checks.vocabulary import check_token_ids, largest_table, vocabulary_sizes
from ..core.fast.paths import FastPaths
from ..core.fast.unpadded import Unpadded
from ..core.loading.columns import (
    as_batch,
    is_flat,
    tensor_collator,
    with_row_count,
    with_token_tensors,
)
from ..core.loading.sets import SetBatches, check_sets
from ..core.model.engines import inside_forward
from ..core.model.forward import call_forward, forward_arguments, own_module, transformers_models
from ..core.model.stock import why_not_stock
from ..core.objective.coupling import Rerun
from ..core.objective.diagnosis import TermGradients
from ..core.objective.direction import choose_direction
from ..core.objective.own_loss import has_token_labels, mean_as_term, own_count, own_loss, own_term
from ..core.objective.reduction import OwnReduction
from ..core.objective.reduction_probe import Probe
from ..core.objective.step import Step, next_tokens
from ..core.objective.terms import SOLE_TERM
from ..core.sequences.rows import RowCounts, streams_in
from ..core.signatures import extends, overrides
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import unwrap
from ..core.upstream.layers import without_ligers_head
from ..errors import SettingError
from ..losses.base import Batch, LossFunction, named_terms
from ..losses.term import Per, Term, Terms
from ..metrics.adapters import MetricSet
from .hooked_evaluation import HookedEvaluationTrainer
from .hooked_loop import Collator

logger = logging.getLogger(__name__)


class LossTrainer(HookedEvaluationTrainer):
    """A `Trainer` for any `nn.Module` and any loss, exact however a step's rows are split.

    It takes `Trainer`'s arguments, and these:

    Args:
        loss: A function from `(outputs, batch)` to a `Term`, a tensor or a dict of them. Or override `loss_terms`.
            With neither, the model's own loss is used. If it is an `nn.Module`, its parameters are trained too.
            Where `train_dataset` is a dict of data sets, this and `data_collator` may be dicts with the same keys.
        metrics: `evaluate` modules or their names, and torchmetrics objects: one, a list, or a dict that names them.
            They are fed batch by batch.
    """

    @extends(Trainer.__init__)
    def __init__(
        self,
        *args: Any,
        loss: LossFunction | Mapping[str, LossFunction | None] | None = None,
        metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        self._take_loss(loss)
        self._ours.metric_set = MetricSet(metrics)
        collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if isinstance(collator, Mapping):
            self._ours.collators, collator = {name: each for name, each in collator.items() if each is not None}, None
            args, kwargs = (
                ((*args[:2], None, *args[3:]), kwargs) if len(args) > 2 else (args, kwargs | {"data_collator": None})
            )
        super().__init__(*args, **kwargs)
        if collator is None:
            self.data_collator = self._default_collator()
        by_set = {"loss": loss if isinstance(loss, Mapping) else (), "data_collator": self._ours.collators}
        check_sets(
            self.train_dataset,
            self.eval_dataset,
            by_set | {"dataset_batch_sizes": self._settings.dataset_batch_sizes or ()},
        )
        if self.compute_loss_func is not None and (self._has_own_terms() or loss is not None):
            raise SettingError("compute_loss_func can't be combined with loss= or loss_terms. Keep one of them.")
        if self.label_smoother is not None and self._has_own_terms():
            logger.warning("label_smoothing_factor applies to the default loss only. Smooth the labels in your loss.")
        if overrides(self, "compute_loss") and self.args.gradient_accumulation_steps > 1:
            logger.warning(
                f"{type(self).__name__} overrides compute_loss, which sees one micro-batch at a time, so a mean taken "
                "there is exact under gradient accumulation only if every micro-batch counts the same. Override "
                "loss_terms instead to get the exact gradient."
            )
        choose_direction(self.args, self._ours.metric_set.lower_is_better())
        self._companions.prepare(unwrap(self.model))

    @property
    def ema_model(self) -> nn.Module | None:
        """With `ema_decay`, the moving average of the model: a frozen copy in eval mode. Otherwise None."""
        average = self._companions.average(unwrap(self.model), check=not self.is_in_train)
        return average.model if average else None

    # ---- What users override ----

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """The batch to use in place of `batch`: the place to mask, noise or relabel.

        It runs once for each micro-batch, before the step's denominators are counted, without gradients and with
        `model` in eval mode. In evaluation its random draws are seeded.
        """
        return batch

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model with the columns that its `forward` accepts. `loss_terms` receives the result."""
        if has_token_labels(batch) and not self._has_own_terms() and self._takes_count(model):
            per = next_tokens if self._model_shifts_labels else "token"
            batch = {**batch, "num_items_in_batch": own_count(per, batch)}
        return call_forward(model, batch, everything=overrides(self, "compute_loss") and not self._reads_all_columns())

    def loss_terms(self, outputs: Any, batch: Batch) -> Terms:
        """The unreduced loss: a `Term`, a tensor, or a dict that names several."""
        terms: Terms = (self._default_terms if (loss := self._given_loss()) is None else loss)(outputs, batch)
        return terms

    # ---- What the other trainers override ----

    def _ema_decay(self) -> float | None:
        return self._settings.ema_decay

    def _default_collator(self) -> Collator:
        if isinstance(self.processing_class, SequenceFeatureExtractor):
            return self.data_collator
        return tensor_collator(self.model, self.processing_class)

    def _complete_batch(self, batch: Batch) -> Batch:
        """Add, mend and check columns, whichever collator made the batch. Doing so twice changes nothing."""
        if "input_ids" not in (batch := as_batch(batch, "The collator")):
            return batch
        # A forward that the user wrote may want its lists as they are.
        if isinstance(module := own_module(self.model), PreTrainedModel):
            batch = with_token_tensors(batch, module, self.args.device)
        if self._settings.run_checks:
            check_token_ids(batch, vocabulary_sizes(module))
        return batch

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        return self._own_term(outputs, batch, self.label_smoother)

    def _outputs_and_terms(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Any, dict[str, Term]]:
        """Run the model and the loss. Either may change `batch`."""
        if not (self._token_labels or self._has_own_terms() or self.label_smoother):
            self._learn_reduction(batch)
        outputs = self.run_model(model, batch)
        token_shape = batch["labels"].shape if self._token_labels else None
        return outputs, named_terms(self.loss_terms(outputs, batch), SOLE_TERM, token_shape)

    @property
    def _fast_paths(self) -> FastPaths | None:
        """A model of any other kind takes them only in an override, and only where they change no random draw."""
        if self._token_labels is None:
            if not (overrides(self, "compute_loss") and next(transformers_models(self.model), None)):
                return None
            self._scorer.paths.keeps_draws = True
        return self._scorer.paths

    def _reads_all_columns(self) -> bool:
        """Whether anything here may use a column that `forward` doesn't take."""
        if self._has_own_terms() or overrides(self, "run_model") or overrides(self, "prepare_batch"):
            return True
        # A `compute_loss` written for `Trainer` calls `model(**inputs)`, and the model's own loss needs no more.
        return not overrides(self, "compute_loss") and type(self)._default_terms is not LossTrainer._default_terms

    # ---- One step ----

    def _begin_run(self, resumed_from: Path | None) -> None:
        self._ours.checks_next_batch, self._ours.reductions = self._settings.run_checks, {}
        streams = streams_in(self.train_dataset) if self._token_labels == "required" else []
        self._ours.row_counts = RowCounts("train_dataset", streams) if self._token_labels else None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._fast_paths is None else without_ligers_head(self.args):
            return super().train(*args, **kwargs)

    def _rehearse_step(self, gradients: TermGradients, modes: Callable[[], None]) -> dict[str, Any]:
        counts, steps = (
            RowCounts("train_dataset") if self._token_labels else None,
            self.args.gradient_accumulation_steps,
        )
        with temporarily(self._ours, row_counts=counts, uncounted=[], items_by_set={}), self._first_batches() as loaded:
            samples, num_items = self.get_batch_samples(loaded, steps, self.args.device)
            seen = []
            with temporarily(self, current_gradient_accumulation_steps=len(samples), model_wrapped=self.model):
                for sample in samples:
                    for name in sample if isinstance(sample, SetBatches) else [None]:
                        with self._in_set(name):
                            seen.append(batch := self._to_device(sample if name is None else sample[name]))
                            self._rehearse_batch(
                                batch, self._ours.items_by_set[name] if name else num_items, gradients, modes
                            )
            return self._describe_step(seen) if is_flat(seen[0]) else {}

    def _rehearse_batch(self, batch: Any, num_items: Any, gradients: TermGradients, modes: Callable[[], None]) -> None:
        modes()
        with self.compute_loss_context_manager():
            loss = self.compute_loss(self.model, copy.copy(batch), num_items_in_batch=num_items)
        divides = self._upstream_divides(num_items) and self.compute_loss_func is None
        share = loss / (self.current_gradient_accumulation_steps if divides else 1)
        gradients.end_batch(share, *self._driver.named(dict.fromkeys((SOLE_TERM, "override"))))

    def _describe_step(self, batches: list[Batch]) -> dict[str, Any]:
        return {}

    def compute_loss_context_manager(self) -> ExitStack:
        stack = super().compute_loss_context_manager()
        if (paths := self._fast_paths) is not None:
            calls_model = (
                self.compute_loss_func is not None or overrides(self, "compute_loss") or overrides(self, "run_model")
            )
            if torch.is_grad_enabled():
                batches = self._driver.step.batches if self._driver.step else []
                stack.enter_context(paths.off_if_small(self.model, batches, self.state.global_step))
                stack.enter_context(self._one_pass("training"))
                stack.enter_context(paths.watching(self.model, calls_model, not overrides(self, "training_step")))
            if calls_model:
                stack.enter_context(Unpadded(paths, self.model_wrapped).installed())
        return stack

    def _one_pass(self, phase: str) -> AbstractContextManager[None]:
        if (paths := self._fast_paths) is None:
            return nullcontext()
        own = self.compute_loss_func is not None or self._has_own_terms()
        own = own or any(
            overrides(self, name) for name in ("compute_loss", "run_model", "training_step", "prediction_step")
        )
        return paths.one_pass(
            phase, own, None if paths.off or not (own or why_not_stock(own_module(self.model))) else self.model
        )

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This micro-batch's share of the step's objective. Outside a training step, the batch's own objective."""
        step = self._step_of(inputs)
        counts = step is None or step.counts_now(self.accelerator)
        # An override may not have passed the count on, but `training_step` still goes by it.
        num_items = self._ours.items_in_step if num_items_in_batch is None else num_items_in_batch
        if self.compute_loss_func is not None:
            loss, outputs = self._loss_from_func(model, inputs, num_items)
            loss = loss if counts else loss * 0
        else:
            is_complete = (step or self._ours.evaluation) and not self._hands_over_collated()
            batch = dict(inputs if is_complete else self._complete_batch(with_row_count(inputs, self._ours.uncounted)))
            loss, outputs = inside_forward(model, lambda module: self._share_of_objective(module, batch, step, counts))
            if step and step.size > 1 and self._upstream_divides(num_items):
                loss = loss * self.current_gradient_accumulation_steps
        return (loss, outputs) if return_outputs else loss

    def _step_of(self, inputs: Any) -> Step | None:
        """The training step that `inputs` are a micro-batch of, if they are one."""
        step, uncounted = self._driver.step, self._ours.uncounted
        if step is None or self._ours.evaluation is not None or not torch.is_grad_enabled():
            return None
        # An override may pass on one of several batches that the collator has put together.
        if uncounted and not (isinstance(first := uncounted[0][0], Mapping) and first.keys() & inputs.keys()):
            return None
        for batch, counts in uncounted if not step.size else ():
            step.add(self._complete_batch(batch), counts)
        return step

    def _share_of_objective(
        self, model: nn.Module, batch: dict[str, Any], step: Step | None, counts: bool
    ) -> tuple[Tensor, Any]:
        evaluation, parameters = self._ours.evaluation, self._companions.loss
        turn = self._driver.take_turn(
            partial(self._run_in_turn, model),
            Rerun(model, parameters.module, self._to_device, partial(self._run_ahead, model)),
            batch,
            self.state,
            counts=counts if evaluation is None else evaluation.counts,
            trains=step is not None,
            evaluated=None if evaluation is None else evaluation.batches,
        )
        if evaluation is not None:
            evaluation.add_terms(turn.terms, turn.plain_weights, turn.loss, turn.outputs, batch)
        elif step is not None and self._settings.run_checks:
            parameters.warn_of_strays([turn.loss, *turn.shares.values()], model, self.optimizer)
        return turn.loss, turn.outputs

    def _run_in_turn(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Any, dict[str, Term]]:
        try:
            result = self._outputs_and_terms(model, batch)
        except IndexError:
            check_token_ids(batch, largest_table(model))
            raise
        self._ours.checks_next_batch = False
        return result

    def _run_ahead(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Term]:
        if self._fast_paths is not None:
            self._fast_paths.cooldown.hold()
        return self._outputs_and_terms(model, batch)[1]

    def _loss_from_func(self, model: nn.Module, batch: Batch, num_items: Any) -> tuple[Tensor, Any]:
        inputs = forward_arguments(model, batch) | ({"labels": batch["labels"]} if "labels" in batch else {})
        if self._ours.evaluation is None:
            loss, outputs = super().compute_loss(model, inputs, True, num_items)
            return loss, outputs
        # Evaluation divides once, at the end, so the function gets this batch's own count.
        per = self._own_loss_per(batch)
        loss, outputs = super().compute_loss(model, inputs, True, None if num_items is None else own_count(per, batch))
        if num_items is not None and self.args.average_tokens_across_devices:
            loss = loss / self.accelerator.num_processes
        terms = {SOLE_TERM: mean_as_term(loss.mean(), per, batch)}
        self._ours.evaluation.add_terms(terms, {SOLE_TERM: 1.0}, loss.mean(), None, batch)
        return loss, outputs

    def _upstream_divides(self, num_items: Any) -> bool:
        """Whether `training_step` divides the loss by the number of micro-batches."""
        if self.loss_is_scaled_for_ga is not None:
            return not self.loss_is_scaled_for_ga
        return not self.model_accepts_loss_kwargs or num_items is None

    # ---- The model's own loss ----

    def _own_term(self, outputs: Any, batch: Batch, smoother: LabelSmoother | None = None) -> Term:
        if (loss := own_loss(outputs)) is not None:
            self._require_known_reduction(batch)
        if loss is not None and self._reduction.is_sum:
            # Training adds up the whole step. Evaluation has no step, so there the figure is per row.
            rows = 1 if self._ours.evaluation else (self._driver.step or Step([batch])).rows_in_all()
            return Term(loss.sum() / count_rows(batch) * rows)
        return own_term(self.model, outputs, batch, self._own_loss_per(batch), smoother, self.args.n_gpu)

    @property
    def _reduction(self) -> OwnReduction:
        if (name := self._ours.set_name) not in self._ours.reductions:
            self._ours.reductions[name] = OwnReduction(self._settings.loss_reduction)
        return self._ours.reductions[name]

    def _takes_count(self, model: nn.Module) -> bool:
        return bool(self.model_accepts_loss_kwargs) and not isinstance(model, nn.DataParallel)

    def _run_probe(self, model: nn.Module, rows: Batch) -> Any:
        """Call the model on rows that aren't a real batch, which an override of `run_model` shouldn't see."""
        return call_forward(model, rows)

    def _for_probe(self, batch: Batch) -> Batch:
        return batch

    def _learn_reduction(self, batch: Batch, is_last_try: bool = False) -> None:
        if self._reduction.is_learnt and not is_last_try:
            return
        step, model = self._driver.step if self._ours.evaluation is None else None, unwrap(self.model)
        batches = list(map(self._for_probe, [batch, *(step.batches if step else ())]))
        # Only the override may know how to call the model.
        needs_override = is_last_try and overrides(self, "run_model") and not self._token_labels
        run = partial(self.run_model if needs_override else self._run_probe, model)
        self._reduction.learn(Probe(model, run, batches, self._takes_count(model), is_last_try))

    def _require_known_reduction(self, batch: Batch) -> None:
        """For a batch on which the model has returned a loss."""
        if self._reduction.lacked_a_loss:
            self._learn_reduction(batch, is_last_try=True)
        step = self._driver.step if self._ours.evaluation is None else None
        if step is not None and (step.size > 1 or self.accelerator.num_processes > 1):
            self._reduction.require_known(self.model, step.batches)

    def _own_loss_per(self, batch: Batch) -> Per:
        """What the loss of the model, of the label smoother or of `compute_loss_func` is a mean over."""
        if (per := self._reduction.per) is not None and (has_token_labels(batch) or per not in ("token", next_tokens)):
            return per
        stock = type(unwrap(self.model)).__module__.startswith(("transformers.", "peft."))
        by_label = self.model_accepts_loss_kwargs or stock or self.label_smoother or self.compute_loss_func
        if not (by_label and has_token_labels(batch)):
            return "example"
        return next_tokens if self._model_shifts_labels else "token"

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs and self._ours.row_counts is not None:
            # A stream can't be read ahead, so only now is it known to have had nothing to learn from.
            logs.update(self._ours.row_counts.close()[0])
            self._ours.row_counts = None
        super().log(logs, start_time)
