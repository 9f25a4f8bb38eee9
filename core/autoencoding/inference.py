"""Using a trained autoencoder: encoding, reconstructing, sampling and interpolating."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...errors import DataError, SettingError
from ...losses.autoencoding import MASK, mask_for, row_sums, with_target
from ...losses.base import Batch, components
from ...losses.latent import MMD
from ...losses.precision import widened
from ...models.autoencoders import VariationalAutoencoder
from ..loading.frames import as_rows
from ..modes import evaluating
from ..randomness import seeded
from ..upstream.engine import inside_forward
from .inputs import collate_with_optional_target, in_model_precision
from .latents import draw_like, encode
from .outputs import decode, has_posterior
from .reconstructor import Reconstructor
from .rows import in_batches

Result = TypeVar("Result")

_ROWS_TO_FIT = 1024


@dataclass
class Inference:
    """Runs the model seeded, in eval mode and without gradients, so a callback can use it in the middle of training.

    Attributes:
        model: The model, in its engine if that shards it.
        run_model: Calls the model on a batch.
        to_device: Moves a batch to the model's device.
    """

    model: nn.Module
    parts: Reconstructor
    run_model: Callable[[nn.Module, Batch], Any]
    collator: Callable[[Any], Any]
    to_device: Callable[[Any], Any]
    accelerator: Accelerator

    def encode(self, data: Any) -> Tensor | list[Tensor]:
        return self._for_each_row(data, self._encode, ndim=3)

    def reconstruct(self, data: Any) -> Tensor | list[Tensor]:
        return self._for_each_row(data, self._reconstruct, ndim=2)

    def reconstruction_error(self, data: Any) -> Tensor:
        def errors(model: nn.Module, batch: Batch) -> Tensor:
            reconstruction, target = with_target(self._reconstruct(model, batch), batch)
            mask = mask_for(target, batch)
            return row_sums((reconstruction - target).square(), mask) / row_sums(torch.ones_like(target), mask)

        return torch.stack(list(self._for_each_row(data, errors, ndim=2)))

    def sample(self, count: int, data: Any, seed: int | None) -> Tensor:
        """Decode latents from the prior, or from a Gaussian fitted to those of `data` where there is none."""
        if count < 1:
            raise SettingError(f"num_samples must be at least 1, not {count}.")
        parts, outputs = self.parts, None
        if data is None and isinstance(parts.module, VariationalAutoencoder):
            latents, has_prior = torch.empty(0, parts.module.config.latent_size), True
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
        return self._decode(drawn, like=outputs)

    def interpolate(self, start: Any, latents: Tensor | list[Tensor], steps: int) -> Tensor:
        """Decode `steps` points between two `latents`, the first of which are those of the row `start`."""
        if steps < 2:
            raise SettingError(f"steps must be at least 2, for the two ends, not {steps}.")
        if isinstance(latents, list):
            raise DataError(f"The two rows' latents differ in shape: {[tuple(each.shape) for each in latents]}.")
        with self._inferring():
            outputs = self._run(self.run_model, next(self._batches([start])))
        shares = torch.linspace(0, 1, steps, dtype=latents.dtype).reshape(-1, *[1] * (latents.ndim - 1))
        return self._decode(torch.lerp(latents[:1], latents[1:], shares), like=outputs)

    def _encode(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = in_model_precision(batch[self.parts.inputs.key(batch)], model)
        return encode(self.parts.module, inputs, batch, partial(self.run_model, model, batch))

    def _reconstruct(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.parts.reconstruction(self.run_model(model, batch), batch)

    def _decode(self, latents: Tensor, like: Any) -> Tensor:
        def work(chunk: Tensor, _: nn.Module, batch: Batch) -> Tensor:
            return self.parts.reconstruction(decode(self.parts.module, chunk.to(self.accelerator.device), like), batch)

        with self._inferring():
            chunks = latents.split(self.parts.settings.eval_batch_size)
            return torch.cat([widened(self._run(partial(work, chunk), {})).cpu() for chunk in chunks])

    def _for_each_row(self, data: Any, work: Callable[[nn.Module, Batch], Tensor], ndim: int) -> Tensor | list[Tensor]:
        rows: list[Tensor] = []
        with self._inferring():
            for batch in self._batches(data):
                values = self._run(work, batch)
                values = widened(values) if values.is_floating_point() else values
                if mask_for(values, batch, ndim) is None:
                    rows += values.cpu()
                else:
                    rows += values[batch[MASK].bool()].cpu().split(batch[MASK].bool().sum(1).tolist())
        return torch.stack(rows) if all(row.shape == rows[0].shape for row in rows) else rows

    def _batches(self, data: Any) -> Iterator[Batch]:
        """All of `data`, on every process, without noise. A separate target column may be absent."""
        if isinstance(data, Mapping) or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__")):
            raise DataError(f"Expected rows, but got one {type(data).__name__}. Put a single row in a list.")
        collate = partial(collate_with_optional_target, self.collator)
        empty = True
        for batch in DataLoader(
            in_batches(as_rows(data), self.collator), self.parts.settings.eval_batch_size, collate_fn=collate
        ):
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
