"""From the supervised trainers' data sets to the micro-batches of a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import DataCollatorWithPadding

from ..collators.tensor import TensorCollator
from ..core.batches import without_labels
from ..core.checks.rows import naming_rows
from ..core.checks.vocabulary import check_token_ids, largest_table
from ..core.devices import keep_on_host
from ..core.fast.regrouping import treats_rows_alone, with_similar_rows_together
from ..core.loading.columns import (
    KeepColumns,
    as_batch,
    without_row_count,
)
from ..core.loading.repeats import CollateMarked, FilledStream, fills_last_batch, for_each_process, without_repeats
from ..core.loading.sets import SetBatches, SetLoader, TrainingSet, check_sets
from ..core.model.engines import inside_forward
from ..core.model.modes import evaluating
from ..core.objective.evaluation import Evaluation
from ..core.objective.reduction import OwnReduction
from ..core.objective.step import Step
from ..core.sequences.rows import RowCounts, require_supervision
from ..core.settings import ArgsWithDefaults, OwnState
from ..core.signatures import overrides
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import unwrap
from ..core.upstream.models import is_compiled
from ..errors import SettingError
from ..losses.base import Batch, LossesBySet, components
from ..metrics.adapters import MetricSet
from ..models.boundary.randomness import seeded
from .arguments import LossArguments
from .hooked import HookedTrainer
from .hooked_loop import Collator, RunState


@dataclass
class LossState(RunState):
    """
    Attributes:
        reductions: For each data set, what is known of the model's own loss.
        uncounted: The step's batches as an override was given them. They are counted if it calls our `compute_loss`.
        collators: Those of the data sets that have their own.
        evaluated_sets: During the evaluation of several sets, each one's name by the prefix of its figures.
        checks_next_batch: Whether the model is yet to be checked on a batch.
    """

    metric_set: MetricSet = field(default_factory=partial(MetricSet, None))
    reductions: dict[str | None, OwnReduction] = field(default_factory=dict)
    uncounted: list[tuple[Any, bool]] = field(default_factory=list)
    row_counts: RowCounts | None = None
    evaluation: Evaluation | None = None
    collators: dict[str, Collator] = field(default_factory=dict)
    evaluated_sets: dict[str, str] = field(default_factory=dict)
    items_by_set: dict[str, Any] = field(default_factory=dict)
    checks_next_batch: bool = False


class HookedBatchTrainer(HookedTrainer):
    """Loads one data set or several, and prepares and counts a step's batches before the first of them runs."""

    _settings = ArgsWithDefaults(LossArguments)
    _ours = OwnState(LossState)
    _token_labels: ClassVar[Literal["required", "optional"] | None] = None
    """For a language model, whether its data must have supervised tokens."""

    # ---- The hooks ----

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        raise NotImplementedError

    def _complete_batch(self, batch: Batch) -> Batch:
        raise NotImplementedError

    def _reads_all_columns(self) -> bool:
        raise NotImplementedError

    # ---- Loading ----

    def _hands_over_collated(self) -> bool:
        """Whether an override gets each batch as the user's collator made it, which may be of any form."""
        is_overridden = any(overrides(self, name) for name in ("compute_loss", "training_step", "prediction_step"))
        is_users = not type(self.data_collator).__module__.startswith("trainersmith.")
        is_users = is_users and self._ours.set_name is None
        return is_overridden and is_users and not (self._has_own_terms() or overrides(self, "prepare_batch"))

    def _rows_to_load(self, dataset: Any, batch_size: int, training: bool) -> Any:
        if training and self._token_labels == "required" and not self._hands_over_collated():
            with seeded(self.args.seed, self.args.device):
                require_supervision(dataset, self._loader_collator(self.data_collator, dataset), self._ours.set_name)
        return for_each_process(dataset, self.accelerator, batch_size, self.args.dataloader_drop_last)

    def _loader_collator(self, collator: Collator, rows: Any) -> Collator:
        expected = self._columns_kept_upstream() if self.args.remove_unused_columns else None
        keep = self._reads_all_columns() and not (overrides(self, "compute_loss") and self._hands_over_collated())
        collator = KeepColumns(collator, expected, keep, getattr(rows, "column_names", None))
        return CollateMarked(collator) if isinstance(rows, FilledStream) else collator

    def _selects_columns(self, dataset: Any) -> bool:
        # Where nothing can want them, dropping columns early saves decoding them. A transform may want any.
        is_plain = dataset is not None and dataset.format["type"] != "custom"
        is_known = isinstance(self.data_collator, TensorCollator | DataCollatorWithPadding)
        return not (is_plain and is_known) or self._reads_all_columns()

    def _check_rows(self, rows: list[Any]) -> None:
        batch = self._complete_batch(self._loader_collator(self.data_collator, rows)(rows))
        check_token_ids(batch, largest_table(self.model))

    def _loader_of_sets(self, datasets: Mapping[str, Any], batch_size: int) -> SetLoader:
        sets, sizes = {}, self._settings.dataset_batch_sizes or {}
        check_sets(datasets, None, {})
        for name, dataset in datasets.items():
            if type(size := sizes.get(name, batch_size)) is not int or size < 1:
                raise SettingError(f"dataset_batch_sizes has {size!r} for {name!r}, but a batch has at least 1 row.")
            with self._in_set(name):
                rows = self._rows_to_load(self._rows_to_use(dataset, True), size, True)
                rows = rows.stream if isinstance(rows, FilledStream) else rows
                sets[name] = TrainingSet(rows, self._loader_collator(self.data_collator, rows), size)
        return SetLoader.of(sets, self.args)

    @contextmanager
    def _in_set(self, name: str | None, trains: bool = True) -> Iterator[None]:
        """In this block the loss, the collator and the step are those of one data set."""
        own = {"data_collator": self._ours.collators[name]} if name in self._ours.collators else {}
        rows = self.train_dataset[name] if trains and name else None
        naming = nullcontext() if rows is None else naming_rows(rows, f"train_dataset[{name!r}]", self._check_rows)
        with temporarily(self._ours, set_name=name), temporarily(self, **own), naming:
            yield

    @property
    def _has_sets(self) -> bool:
        by_set = isinstance(self._whole_loss(), LossesBySet) or bool(self._ours.collators)
        return by_set or isinstance(self.train_dataset, Mapping)

    def _with_set_name(self, batch: Batch) -> Batch:
        return {**batch, "dataset": self._ours.set_name} if self._has_sets and self._reads_all_columns() else batch

    def _real_rows(self, loaded: Any, training: bool) -> tuple[Batch, bool]:
        size, is_filled = self._loader_batch_size(training), fills_last_batch(self.args, training)
        batch, counts = without_repeats(loaded, self.accelerator, size, is_filled)
        return batch, counts

    def _with_prepare_batch(self, batch: Batch, seed: int | None = None) -> Batch:
        batch = self._with_set_name(batch)
        if not overrides(self, "prepare_batch"):
            return batch
        model = self.model_wrapped if self._is_sharded else unwrap(self.model)
        with nullcontext() if seed is None else seeded(seed, self.args.device), torch.no_grad(), evaluating(model):
            prepared = inside_forward(model, lambda module: (None, self.prepare_batch(module, dict(batch))))[1]
        return self._complete_batch(as_batch(prepared, "prepare_batch"))

    # ---- One step ----

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._ours.uncounted = []
        if isinstance(self.train_dataset, Mapping):
            return self._samples_of_sets(epoch_iterator, num_batches, device)
        step = self._driver.begin_step(self.state.global_step, self.args.average_tokens_across_devices)

        carry_weight: list[bool] = []

        def batches() -> Iterator[Batch]:
            for loaded in epoch_iterator:
                batch, counts = self._real_rows(loaded, training=True)
                carry_weight.append(counts)
                if self._hands_over_collated():
                    self._ours.uncounted.append((dict(batch) if isinstance(batch, Mapping) else batch, counts))
                yield without_row_count(batch) if self._ours.uncounted else self._for_training(batch)

        samples, num_items = super().get_batch_samples(batches(), num_batches, device)
        real = sum(carry_weight)
        samples = samples if self._ours.uncounted else self._added_to(step, samples, real)
        if num_items is not None and self.accelerator.num_processes > 1:
            # Upstream has counted the labels of a filler too. Every process must take part in counting again.
            num_items = self._count_labels([*samples[:real], *map(without_labels, samples[real:])])
        return samples, num_items

    def _added_to(self, step: Step, batches: list[Batch], real: int) -> list[Batch]:
        """The step's micro-batches as they are to be trained on. The first `real` of them carry weight."""
        batches = [*with_similar_rows_together(batches[:real], self._may_regroup), *batches[real:]]
        for place, batch in enumerate(batches):
            step.add(batch, counts=place < real)
        return batches

    def _may_regroup(self) -> bool:
        """Whether it is certain that the result doesn't depend on which rows share a micro-batch."""
        if self._token_labels != "required" or self._scorer.paths.off or self.neftune_noise_alpha is not None:
            return False
        # These two need the widths that the collator gave.
        if self.args.torch_compile or is_compiled(self.model) or self.args.include_num_input_tokens_seen == "all":
            return False
        hooks = ("training_step", "_prepare_inputs", "compute_loss", "run_model", "loss_terms")
        is_ours = all(type(each).__module__.startswith("trainersmith.") for each in components(self._given_loss()))
        is_ours = is_ours and self.compute_loss_func is None and not any(overrides(self, name) for name in hooks)
        return is_ours and treats_rows_alone(unwrap(self.model))

    def _for_training(self, loaded: Batch) -> Batch:
        batch, counts = self._complete_batch(loaded), self._ours.row_counts
        batch = self._with_prepare_batch(counts.take(batch, self._ours.set_name) if counts else batch)
        if self._fast_paths is not None:
            # The device has little left to do now. During the step, reading a mask would drain its queue.
            keep_on_host(batch.values())
        return batch

    def _samples_of_sets(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        samples: list[SetBatches] = super().get_batch_samples(epoch_iterator, num_batches, device)[0]
        for name in self.train_dataset if samples else ():
            with self._in_set(name):
                step = self._driver.begin_step(self.state.global_step, self.args.average_tokens_across_devices)
                ready = [
                    self._for_training(self._real_rows(send_to_device(each[name], device), True)[0]) for each in samples
                ]
                for each, batch in zip(samples, self._added_to(step, ready, len(ready)), strict=True):
                    each[name] = batch
                self._ours.items_by_set[name] = self._count_labels(step.batches)
        return samples, None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not isinstance(inputs, SetBatches):
            return self._train_on(model, inputs, num_items_in_batch)
        losses, ends_step = list[Tensor](), self.accelerator.sync_gradients
        for name, batch in inputs.items():
            # DeepSpeed takes its step with the backward pass that ends one.
            self.accelerator.sync_gradients = ends_step and len(losses) == len(inputs) - 1
            with self._in_set(name):
                losses.append(self._train_on(model, batch, self._ours.items_by_set[name]))
        return torch.stack(losses).sum()

    def _train_on(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        if self._driver.step is not None and not self._ours.uncounted:
            self._driver.step.follow(inputs)
        return super().training_step(model, inputs, num_items_in_batch)
