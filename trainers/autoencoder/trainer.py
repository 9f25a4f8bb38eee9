"""The trainer for models whose input is their target."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from ...core.autoencoding.inputs import collate_with_optional_target, in_model_precision
from ...core.autoencoding.latents import draw_like, encode
from ...core.autoencoding.noise import Noise
from ...core.autoencoding.outputs import decode, has_posterior
from ...core.randomness import seeded
from ...core.upstream.engine import inside_forward, shards_parameters
from ...errors import DataError, SettingError
from ...losses.autoencoding import MASK, mask_for, row_sums, with_target
from ...losses.base import Batch, components
from ...losses.latent import MMD
from ...losses.precision import widened
from ...models.autoencoders import VariationalAutoencoder
from ..loss import LossTrainer
from ..signatures import extends
from .evaluating import EvaluatingTrainer

Result = TypeVar("Result")

_ROWS_TO_FIT = 1024


class AutoencoderTrainer(EvaluatingTrainer):
    """A `Trainer` for autoencoders, which needs no labels.

    The model returns its own loss, or only a reconstruction. `loss_terms` and `loss=` find what to reconstruct in
    `batch["target"]`. It takes `LossTrainer`'s arguments, with the settings of `AutoencoderArguments`, and this:

    Args:
        noise: A function that corrupts a batch of inputs, for denoising. The target stays clean.
    """

    @extends(LossTrainer.__init__)
    def __init__(self, *args: Any, noise: Noise | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, noise=noise, **kwargs)

    def encode(self, data: Any) -> Tensor | list[Tensor]:
        """The latents of each row of `data`, which is anything that could be a data set.

        They come from the model's `encode`, else from its output `mean`, `quantized` or `latent`, else from its
        `encoder`. Where they differ in length, they are a list.
        """
        return self._for_each_row(data, self._encode, ndim=3)

    def reconstruct(self, data: Any) -> Tensor | list[Tensor]:
        """The reconstruction of each row, on the data's scale. No noise is added. Uneven sequences give a list."""
        return self._for_each_row(data, self._reconstruct, ndim=2)

    def reconstruction_error(self, data: Any) -> Tensor:
        """Each row's mean squared error: an anomaly score. No noise is added."""

        def errors(model: nn.Module, batch: Batch) -> Tensor:
            reconstruction, target = with_target(self._reconstruct(model, batch), batch)
            mask = mask_for(target, batch)
            return row_sums((reconstruction - target).square(), mask) / row_sums(torch.ones_like(target), mask)

        return torch.stack(list(self._for_each_row(data, errors, ndim=2)))

    def sample(self, num_samples: int, *, data: Any = None, seed: int | None = None) -> Tensor:
        """Decode random latents.

        A variational model's, or one's trained with `MMD`, come from the standard normal prior. Any other model has
        no prior, so they come from a Gaussian fitted to the latents of up to 1,024 rows.

        Args:
            num_samples: How many to draw.
            data: The rows that show what latents look like. By default the training set, or the evaluation set.
            seed: Draw from this seed, and leave the global generator alone.
        """
        if num_samples < 1:
            raise SettingError(f"num_samples must be at least 1, not {num_samples}.")
        module, outputs = self._module, None
        if data is None and isinstance(module, VariationalAutoencoder):
            latents, has_prior = torch.empty(0, module.config.latent_size), True
        else:
            batches = self._batches(self._own_rows() if data is None else data)
            with self._inferring():
                first = next(batches)
                outputs = self._run(self.run_model, first)
                has_prior = has_posterior(outputs) or self._diffusers_kind == "AutoencoderKL"
                has_prior = has_prior or any(isinstance(part, MMD) for part in components(self.loss))
                more = itertools.islice(batches, 0 if has_prior else (_ROWS_TO_FIT - 1) // self.args.eval_batch_size)
                encoded = [self._run(self._encode, batch).cpu() for batch in itertools.chain([first], more)]
            latents = widened(torch.cat([each for each in encoded if each.shape[1:] == encoded[0].shape[1:]]))
        with nullcontext() if seed is None else seeded(seed, self.args.device):
            drawn = torch.randn(num_samples, *latents.shape[1:]) if has_prior else draw_like(latents, num_samples)
        return self._decode(drawn, like=outputs)

    def interpolate(self, start: Any, end: Any, steps: int = 8) -> Tensor:
        """Decode `steps` evenly spaced points on the line between two rows' latents, both ends included."""
        if steps < 2:
            raise SettingError(f"steps must be at least 2, for the two ends, not {steps}.")
        latents = self.encode([start, end])
        if isinstance(latents, list):
            raise DataError(f"The two rows' latents differ in shape: {[tuple(each.shape) for each in latents]}.")
        with self._inferring():
            outputs = self._run(self.run_model, next(self._batches([start])))
        shares = torch.linspace(0, 1, steps, dtype=latents.dtype).reshape(-1, *[1] * (latents.ndim - 1))
        return self._decode(torch.lerp(latents[:1], latents[1:], shares), like=outputs)

    def _encode(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = in_model_precision(batch[self._inputs.key(batch)], model)
        return encode(self._module, inputs, batch, partial(self.run_model, model, batch))

    def _reconstruct(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._scale.reconstruction(self._module, self.run_model(model, batch), batch)

    def _decode(self, latents: Tensor, like: Any) -> Tensor:
        module = self._module

        def work(chunk: Tensor, _: nn.Module, batch: Batch) -> Tensor:
            outputs = decode(module, chunk.to(self.args.device), like)
            return self._scale.reconstruction(module, outputs, batch)

        with self._inferring():
            chunks = latents.split(self.args.eval_batch_size)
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
        collate = partial(collate_with_optional_target, self.data_collator)
        loader = DataLoader(self._batched(data), self.args.eval_batch_size, collate_fn=collate)
        empty = True
        for batch in loader:
            empty = False
            yield self._for_loss(Trainer._prepare_inputs(self, self._inputs.complete(batch, needs_target=False)))
        if empty:
            raise DataError("There are no rows in the data.")

    def _own_rows(self) -> Any:
        for dataset in (self.train_dataset, self.eval_dataset):
            if dataset is not None:
                return next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
        raise DataError("Sampling from this model needs rows to learn what its latents look like. Pass data=.")

    def _run(self, work: Callable[[nn.Module, Batch], Result], batch: Batch) -> Result:
        model = self.model_wrapped if shards_parameters(self) else self.model
        return inside_forward(model, lambda module: (None, work(module, batch)))[1]

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        """Seeded, in eval mode and without gradients. A callback can do this in the middle of training."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with seeded(self.args.seed, self.args.device), torch.no_grad(), self.accelerator.autocast():
                yield
        finally:
            for module, training in modes:
                module.training = training
