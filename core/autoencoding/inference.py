"""Using a trained autoencoder: encoding, reconstructing, sampling and interpolating."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...collators.autoencoder_columns import MEMBER
from ...collators.columns import as_tensor
from ...errors import DataError, ModelError, SettingError
from ...losses.autoencoding import MASK, TARGET, TARGET_MASK, mask_for, mask_name, row_sums, with_target
from ...losses.base import Batch, components
from ...losses.latent import MMD
from ...losses.precision import widened
from ...metrics.tally import Tally
from ...models.autoencoders import VariationalAutoencoder
from ...models.boundary.randomness import seeded
from ..loading.frames import as_rows
from ..model.engines import inside_forward
from ..model.modes import evaluating
from .anomalies import Labels, Scores, labels_in_table, labels_of
from .description import Description
from .inputs import collate_with_optional_target, in_model_precision, is_signal
from .latents import draw_like, encode
from .measuring import reconstruction_sums
from .noise import Noise, awaiting_noise, with_noise
from .outputs import conditions_of, decode, has_posterior, recording
from .reconstructor import Reconstructor
from .rows import in_batches
from .table_scores import RowErrors, table_scores
from .torch_modes import WithoutGaussianNoise
from .windows import Windows

Result = TypeVar("Result")

_ROWS_TO_FIT = 1024


@dataclass
class Inference:
    """Runs the model seeded, in eval mode and without gradients, so a callback can use it in the middle of training.

    Attributes:
        model: The model, in its engine if that shards it.
        run_model: Calls the model on a batch.
        to_device: Moves a batch to the model's device.
        description: What the run knows about a table's columns.
        members: How many members of an ensemble score each row.
    """

    model: nn.Module
    parts: Reconstructor
    run_model: Callable[[nn.Module, Batch], Any]
    collator: Callable[[Any], Any]
    to_device: Callable[[Any], Any]
    accelerator: Accelerator
    description: Description
    members: int = 1

    def encode(self, data: Any) -> Tensor | list[Tensor]:
        if isinstance(data, Windows):
            return torch.cat([*self.latents(data)])[data.ending_at_rows()]
        return self._for_each_row(data, self._encode, ndim=3)

    def latents(self, data: Any) -> Iterator[Tensor]:
        return self._results(data, self._encode)

    def run_on(self, data: Any, limit: int) -> None:
        with self._inferring():
            for batch in self._batches(data, limit):
                self._run(self.run_model, batch)

    def reconstruct(self, data: Any) -> Tensor | list[Tensor]:
        if isinstance(data, Windows):
            return torch.from_numpy(data.by_row(map(self.time_first, self._results(data, self._reconstruct))))
        return self._for_each_row(data, self._reconstruct, ndim=2)

    def reconstruction_error(self, data: Any) -> Tensor:
        if isinstance(data, Windows):
            rows = torch.from_numpy(data.scored_values)
            return (torch.as_tensor(self.reconstruct(data)) - rows).square().nanmean(1).to(torch.get_default_dtype())

        def errors(model: nn.Module, batch: Batch) -> Tensor:
            return _squared_errors(self._reconstruct(model, batch), batch)[0]

        return torch.stack(list(self._for_each_row(data, errors, ndim=2)))

    def time_first(self, windows: Any) -> Any:
        """An array of windows as `(windows, steps, width)`, however the model takes them."""
        is_turned = getattr(self.collator, "input_type", None) == "signal"
        return np.asarray(windows).swapaxes(1, 2) if is_turned else np.asarray(windows)

    def errors(self, data: Any, limit: int | None = None) -> Iterator[RowErrors | Scores]:
        """What the scores of all rows are made from, or those of the batches that hold the first `limit`."""
        if isinstance(data, Windows):
            data = data.select(slice(limit))
            steps, labels = data.covered, labels_in_table(data.source, self.parts.settings.label_names)
            squares = data.by_row(map(self.time_first, self._results(data, lambda *each: self._squares(*each)[1])))
            squares[data.is_short[steps]] = 0
            # Without its label, a row that has no score counts in no figure.
            given = [Labels(labels[data.rows[n]] if labels and not data.is_short[n] else None) for n in steps]
            yield RowErrors(squares, data.scored_values, given, data.movement(), data.stretches[steps])
            return
        with self._inferring():
            found = [self._errors(batch) for batch in self._batches(data, limit)]
        yield from found

    def scores(self, errors: Iterable[RowErrors | Scores], were_counted: bool = False) -> Scores:
        scores, table = Scores(), self.description.table
        for each in errors:
            if isinstance(each, Scores):
                scores.add(each)
            elif table is not None:
                scores.add(table_scores(each, table, self.description, were_counted))
        return scores

    def score_batch(self, batch: Batch) -> Scores:
        with self._inferring():
            return self.scores([self._errors(self.parts.for_loss(self.to_device(batch)))])

    def usual_error(self, data: Any, noise: Noise | None, limit: int) -> float:
        """The geometric mean of the rows' errors, which a few anomalies hardly move. The noise is always the same."""
        logs = []
        with self._inferring():
            for batch in self._batches(data, limit):
                batch = batch if noise is None else with_noise(noise, awaiting_noise(batch), self.parts.inputs)
                logs.append(self._run(self._squares, batch)[0].clamp_min(1e-30).log())
        # All processes must come to one decision.
        return float(self.accelerator.reduce(torch.cat(logs).nanmean(), "mean").exp())

    def means(self, data: Any, runs: bool) -> dict[str, Tensor]:
        """The means of `error_sums` over `data`. Unless the model `runs`, only those of the target mean anything."""
        tally = Tally()
        with self._inferring():
            for batch in self._batches(data):
                reconstruction = self._run(self._reconstruct, batch) if runs else batch[TARGET]
                tally.add(reconstruction_sums(*with_target(reconstruction, batch), batch))
        return tally.means()

    def sample(self, count: int, data: Any, seed: int | None, conditions: Batch) -> Tensor:
        """Decode latents from the prior, or from a Gaussian fitted to those of `data` where there is none."""
        if count < 1:
            raise SettingError(f"num_samples must be at least 1, not {count}.")
        parts, outputs = self.parts, None
        if data is None and isinstance(parts.module, VariationalAutoencoder):
            config = parts.module.config
            steps = [-(-config.input_shape[-1] // config.samples_per_latent)] if config.body == "conv1d" else []
            latents, has_prior = torch.empty(0, *steps, config.latent_size), True
        elif data is None:
            raise DataError("Sampling from this model needs rows to learn what its latents look like. Pass data=.")
        else:
            batches = self._batches(data)
            with self._inferring():
                first = next(batches)
                outputs = self._run(self.run_model, first)
                has_prior = has_posterior(outputs) or parts.diffusers_kind == "AutoencoderKL"
                has_prior = has_prior or any(isinstance(part, MMD) for part in components(parts.loss))
                more = itertools.islice(
                    batches, 0 if has_prior else (_ROWS_TO_FIT - 1) // parts.settings.eval_batch_size
                )
                encoded = [self._run(self._encode, batch).cpu() for batch in itertools.chain([first], more)]
            latents = widened(torch.cat([each for each in encoded if each.shape[1:] == encoded[0].shape[1:]]))
        with nullcontext() if seed is None else seeded(seed, self.accelerator.device):
            drawn = torch.randn(count, *latents.shape[1:]) if has_prior else draw_like(latents, count)
        return self._decode(drawn, outputs, self._for_each(conditions, count))

    def interpolate(self, rows: list[Any], latents: Tensor | list[Tensor], steps: int, conditions: Batch) -> Tensor:
        """Decode `steps` points between the `latents` of two `rows`, whose conditions hold unless others are given."""
        if steps < 2:
            raise SettingError(f"steps must be at least 2, for the two ends, not {steps}.")
        if isinstance(latents, list):
            raise DataError(f"The two rows' latents differ in shape: {[tuple(each.shape) for each in latents]}.")
        with self._inferring():
            start, end = (next(self._batches([row])) for row in rows)
            outputs = self._run(self.run_model, start)
        names = [name for name in conditions_of(self.parts.module) if name in start and name in end]
        own = {name: _between(start[name], end[name], steps) for name in names if name not in conditions}
        shares = torch.linspace(0, 1, steps, dtype=latents.dtype).reshape(-1, *[1] * (latents.ndim - 1))
        return self._decode(
            torch.lerp(latents[:1], latents[1:], shares), outputs, own | self._for_each(conditions, steps)
        )

    def _for_each(self, conditions: Batch, count: int) -> dict[str, Tensor]:
        """Each condition with a value for each of `count` latents."""
        if unknown := [name for name in conditions if name not in conditions_of(self.parts.module)]:
            taken = list(conditions_of(self.parts.module))
            raise SettingError(f"`conditions` names {unknown}, but the decoder takes {taken} beside the latents.")
        tensors = {}
        for name, value in conditions.items():
            tensor = as_tensor(value)
            if tensor is None or (tensor.ndim and len(tensor) not in (1, count)):
                raise SettingError(f"The condition {name!r} must be a number, or an array with 1 or {count} rows.")
            tensors[name] = tensor.expand(count, *tensor.shape[1:])
        return tensors

    def _errors(self, batch: Batch) -> RowErrors | Scores:
        values, squares = self._run(self._squares, batch)
        labels = [*map(Labels, labels_of(batch, self.parts.settings.label_names) or [None] * len(values))]
        table = self.description.table
        # A collator of the user's own may give something else than the table's encoding.
        if table is None or TARGET_MASK not in batch or squares.shape[1:] != (len(table.fills),):
            return Scores(values.tolist(), labels)
        rows = batch[TARGET].cpu().double().masked_fill(~batch[TARGET_MASK].bool().cpu(), torch.nan)
        return RowErrors(squares.cpu().double().numpy(), rows.numpy(), labels)

    def _squares(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean of the members' errors, which is on the scale of a held-out row's. That of their mean is lower."""
        batches, target = [batch], batch[TARGET]
        if self.members > 1 and MEMBER not in batch:
            batches = [{**batch, MEMBER: target.new_full((len(target),), n).long()} for n in range(self.members)]
        encoder: Any = self.parts.module.encoder if self.members > 1 else None
        with WithoutGaussianNoise(), recording(encoder) as calls:
            errors = [_squared_errors(self._reconstruct(model, each), each) for each in batches]
        if calls and all(len(arguments) == 1 for arguments, _ in calls):
            raise ModelError(
                f"The ensemble's threshold is for the errors of its single members, but `{MEMBER}` didn't reach "
                "`Autoencoder.forward`. Pass it on from the batch, in your `run_model` or `forward`."
            )
        means, squares = (torch.stack(each).mean(0) for each in zip(*errors, strict=True))
        return means, squares

    def _results(self, data: Any, work: Callable[[nn.Module, Batch], Tensor]) -> Iterator[Tensor]:
        """Each batch's result, on the CPU. The model stays in eval mode until the last has been taken."""
        with self._inferring():
            for batch in self._batches(data):
                yield widened(self._run(work, batch)).cpu()

    def _encode(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = in_model_precision(batch[self.parts.inputs.key(batch)], model)
        return encode(self.parts.module, inputs, batch, partial(self.run_model, model, batch))

    def _reconstruct(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.parts.reconstruction(self.run_model(model, batch), batch)

    def _decode(self, latents: Tensor, like: Any, conditions: Mapping[str, Tensor]) -> Tensor:
        def work(rows: slice, _: nn.Module, batch: Batch) -> Tensor:
            device = self.accelerator.device
            columns = {name: in_model_precision(each[rows].to(device), self.model) for name, each in conditions.items()}
            return self.parts.reconstruction(decode(self.parts.module, columns, latents[rows].to(device), like), batch)

        size = self.parts.settings.eval_batch_size
        with self._inferring():
            chunks = (slice(first, first + size) for first in range(0, len(latents), size))
            return torch.cat([widened(self._run(partial(work, rows), {})).cpu() for rows in chunks])

    def _for_each_row(self, data: Any, work: Callable[[nn.Module, Batch], Tensor], ndim: int) -> Tensor | list[Tensor]:
        rows: list[Tensor] = []
        with self._inferring():
            for batch in self._batches(data):
                values = self._run(work, batch)
                values = widened(values) if values.is_floating_point() else values
                name = mask_name(values, batch, ndim)
                if name == TARGET_MASK and is_signal(batch):
                    rows += (row[:, real] for row, real in zip(values.cpu(), batch[MASK].bool().cpu(), strict=True))
                elif name is None or name == TARGET_MASK:
                    rows += values.cpu()
                else:
                    rows += values[batch[name].bool()].cpu().split(batch[name].bool().sum(1).tolist())
        return torch.stack(rows) if all(row.shape == rows[0].shape for row in rows) else rows

    def _batches(self, data: Any, limit: int | None = None) -> Iterator[Batch]:
        """The batches of `data`, or of its first `limit` rows, without noise. A target column may be absent."""
        if isinstance(data, Mapping) or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__")):
            raise DataError(f"Expected rows, but got one {type(data).__name__}. Put a single row in a list.")
        collate = partial(collate_with_optional_target, self.collator)
        empty, size = True, self.parts.settings.eval_batch_size
        loader = DataLoader(in_batches(as_rows(data), self.collator), size, collate_fn=collate)
        for batch in itertools.islice(loader, None if limit is None else -(-limit // size)):
            empty = False
            yield self.parts.for_loss(self.to_device(self.parts.inputs.complete(batch, needs_target=False)))
        if empty:
            raise DataError("There are no rows in the data.")

    def _run(self, work: Callable[[nn.Module, Batch], Result], batch: Batch) -> Result:
        return inside_forward(self.model, lambda module: (None, work(module, batch)))[1]

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        with evaluating(self.model), seeded(self.parts.settings.seed, self.accelerator.device):
            self.model.eval()  # A model may override `train` to do more than set its flags.
            with torch.no_grad(), self.accelerator.autocast():
                yield


def _squared_errors(reconstruction: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's mean squared error, and the squared error of each element, which is 0 where it doesn't count."""
    reconstruction, target = with_target(reconstruction, batch)
    errors, mask = (reconstruction - target).square(), mask_for(target, batch)
    means = row_sums(errors, mask) / row_sums(torch.ones_like(target), mask)
    return means, errors.masked_fill(mask == 0, 0) if mask is not None and mask.shape == errors.shape else errors


def _between(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """A condition at each step from one row to another. Numbers blend, and a class changes half-way."""
    shares = torch.linspace(0, 1, steps, device=start.device).reshape(-1, *[1] * (start.ndim - 1))
    return (
        torch.lerp(start, end, shares.to(start.dtype)) if start.is_floating_point() else start.where(shares < 0.5, end)
    )
