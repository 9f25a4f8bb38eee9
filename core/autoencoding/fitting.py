"""What a run fits to its rows besides the weights: its defaults before it, its end, and its threshold after it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from ...errors import SettingError
from ...models.autoencoders import VariationalAutoencoder
from .activations import ActivationDataset
from .held_out import Split
from .inference import Inference
from .input_scale import fit_input_scale
from .learning import kl_weight_for, warn_if_nothing_learnt
from .noise import Noise
from .reconstructor import Reconstructor
from .rows import Replayed, is_indexable, spread
from .run import Run
from .stopping import ROWS_TO_MEASURE, StopAtPlateau


@dataclass(frozen=True)
class Fitting:
    """
    Attributes:
        inference: Gives the model as it is when called, since an engine wraps it only once the run has begun.
        train_rows: The training set, or the first of several.
        eval_rows: Likewise.
        members: How many folds cross-validate a table.
    """

    run: Run
    parts: Reconstructor
    inference: Callable[[], Inference]
    train_rows: Any
    eval_rows: Any
    members: int

    def split(self, rows: Any, is_first: bool = True) -> Split:
        """Only the first training set spares rows, and only if there is no evaluation set."""
        may_hold_out = self.eval_rows is None and (is_first or rows is self.train_rows)
        return self.run.split(rows, self.parts, self.members, may_hold_out)

    def begin(self, afresh: bool) -> None:
        """Describe the run that begins, in place of any that trained the model before."""
        self.run.description.members = self.members
        if afresh:
            self.run.description.held_out_errors = {}
            self.run.take_as_normal(self.train_rows, self.parts)

    def fit_defaults(self, has_own_terms: bool) -> None:
        """Fit a new model's default KL weight, or its scale, to the training rows."""
        if not self.run.is_new:
            return
        if isinstance(module := self.parts.module, VariationalAutoencoder) and not has_own_terms:
            weight = kl_weight_for(self.inference(), self._normal_examples, module.config.samples_per_latent)
            self.run.description.kl_weight = weight
        has_activations = isinstance(self.train_rows, ActivationDataset)
        for model in self.parts.sparse_parts:
            if model.config.input_scale is None and (has_activations or model.config.activation != "top_k"):
                fit_input_scale(model, self.inference(), self._normal_examples)

    def stopping(self, noise: Noise | None) -> StopAtPlateau | None:
        """The callback for `patience_steps`, if that is set."""
        split, held = self._held_out()  # Labels that are unclear stop the run now, and not at its first checkpoint.
        if not (patience := self.parts.settings.patience_steps):
            return None
        if self.eval_rows is None and not is_indexable(self.train_rows):
            raise SettingError("No row of a stream can be held out, so `patience_steps` needs an `eval_dataset`.")
        rows = split.trained if held is None else held
        rows = spread(rows, ROWS_TO_MEASURE) if is_indexable(rows) else rows

        def measure() -> float:
            return self.inference().usual_error(rows, noise, ROWS_TO_MEASURE)

        return StopAtPlateau(patience, measure, self.run.description.held_out_errors)

    def fit_threshold(self) -> None:
        split, held = self._held_out()
        self.run.fit_threshold(self.inference(), held, split)

    @contextmanager
    def for_other_weights(self, weights: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """In this block the threshold is that of the model within `weights`. Without training rows there is none."""
        with self.run.with_other_threshold():
            if self.train_rows is not None:
                with weights():
                    self.fit_threshold()
            yield

    def check_learning(self) -> None:
        warn_if_nothing_learnt(self.inference(), self._normal_examples)

    def _held_out(self) -> tuple[Split, Any]:
        split = self.split(self.train_rows)
        held = self.run.held_out(split, self.eval_rows, self.parts)
        if held is None and self.run.description.rarity is not None and isinstance(self.train_rows, Replayed):
            raise SettingError(
                "anomaly_score='combined' reads normal rows again after training, which an iterator can't give. Pass "
                "an `eval_dataset` and a `false_alarm_rate` above 0, or a list of the rows."
            )
        return split, held

    @property
    def _normal_examples(self) -> Any:
        if isinstance(self.train_rows, ActivationDataset):
            return self.train_rows._sample
        return self.run.examples(self.run.normal_rows(self.train_rows, self.parts), self.parts)
