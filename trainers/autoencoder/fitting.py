"""How `AutoencoderTrainer` loads, runs and scores a batch."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length, unwrap_peft_model

from ...collators.autoencoder import AutoencoderCollator
from ...core.autoencoding.dead_latents import IdleStepCounter
from ...core.autoencoding.diffusers_models import diffusers_kind, run_with_codes, run_with_posterior
from ...core.autoencoding.inputs import ModelInputs, fitted_collator, in_model_precision
from ...core.autoencoding.measuring import unpadded
from ...core.autoencoding.noise import Noise, corrupt, noise_function
from ...core.autoencoding.outputs import OutputScale, decode, has_reconstruction, logged_scalars
from ...core.autoencoding.rows import CachedRows, NumberedRows, Stream, is_plain_table
from ...core.batches import call_forward
from ...core.objective.terms import SOLE_TERM, own_loss
from ...core.upstream.engine import unwrap
from ...errors import DataError, LossError
from ...losses.autoencoding import DECODING, MASK, TARGET, Decoding, mask_for, reconstruction_and_target
from ...losses.base import Batch, Loss, components, named_terms
from ...losses.perceptual import SSIM, FeatureLoss
from ...losses.reconstruction import ElementwiseLoss
from ...losses.term import Terms
from ...models.autoencoders import SparseAutoencoder
from ..arguments import with_defaults
from ..loss import LossTrainer
from .arguments import AutoencoderArguments

logger = logging.getLogger(__name__)


class FittingTrainer(LossTrainer):
    """A `LossTrainer` whose target is its input."""

    def __init__(self, *args: Any, noise: Noise | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings, module = self._settings, self._module
        self._noise = noise_function(noise or settings.noise, settings.noise_level, settings.noise_patch_size)
        self._inputs = ModelInputs(module, settings)
        self._diffusers_kind = diffusers_kind(module)
        self._scale_for: tuple[Any, OutputScale] = ((), self._new_scale())
        self._default_loss: Loss | None = None
        if isinstance(self.data_collator, AutoencoderCollator):
            self.data_collator = fitted_collator(self.data_collator, module, settings, self.processing_class)
        self._idle_steps = IdleStepCounter()
        if isinstance(module, SparseAutoencoder):
            self.add_callback(self._idle_steps)

    @property
    def _settings(self) -> AutoencoderArguments:
        return with_defaults(self.args, AutoencoderArguments)

    @property
    def _module(self) -> nn.Module:
        """The user's own module, under any engine or adapter."""
        # Unwrapping is slow enough to show in a small model's step, and most models aren't wrapped.
        is_wrapped = type(self.model).__module__.startswith(("torch.", "deepspeed.", "peft."))
        module: nn.Module = unwrap_peft_model(unwrap(self.model)) if is_wrapped else self.model
        return module

    @property
    def _scale(self) -> OutputScale:
        key = (self.loss, self._settings.output_activation)
        if self._scale_for[0] != key:
            self._scale_for = (key, self._new_scale())
        return self._scale_for[1]

    def _new_scale(self) -> OutputScale:
        return OutputScale(self.loss, self._settings.output_activation, self._module)

    # ---- Data ----

    def _default_collator(self) -> Callable[[Any], Any]:
        return AutoencoderCollator()

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        rows = self._batched(dataset, cache=bool(kwargs.get("is_training")))
        # A sampler that groups by length reads the data set itself.
        sample = sampler_fn and (lambda _: sampler_fn(dataset))
        return super()._get_dataloader(rows, description, batch_size, sample, *args, **kwargs)

    def _batched(self, dataset: Any, cache: bool = False) -> Any:
        """`dataset` as our collator reads it best. Any other collator, or a subclass of ours, gets plain rows."""
        if hasattr(dataset, "iloc"):
            raise DataError("Indexing a DataFrame gives columns, not rows. Pass `frame[feature_names].to_numpy()`.")
        if isinstance(dataset, IterableDataset):
            return dataset
        if not hasattr(dataset, "__getitem__"):
            return Stream(dataset)
        collator = self.data_collator
        if type(collator) is not AutoencoderCollator or not has_length(dataset):
            return dataset
        budget = int(self._settings.decoded_cache_mb * 2**20)
        if cache and budget > 0:
            if not is_plain_table(dataset) or collator.processing_class is not None:
                logger.info("Decoded rows aren't cached: the data set or the processing_class may vary them.")
            elif self.args.dataloader_num_workers:
                logger.info("Decoded rows aren't cached: each of the loader's workers would fill a cache of its own.")
            else:
                return CachedRows(dataset, collator, budget)
        return NumberedRows(dataset, collator)

    def _complete_batch(self, batch: Batch) -> Batch:
        batch = self._inputs.complete(batch)
        if self._reads_all_columns() or not self.args.remove_unused_columns:
            return batch
        # A `compute_loss` written for `Trainer` calls `model(**inputs)`. A mask that hides nothing isn't needed.
        kept = {*self._inputs.accepts, self._inputs.key(batch), TARGET}
        return {name: value for name, value in batch.items() if name in kept or (name == MASK and not value.all())}

    def _prepare_inputs(self, inputs: Any) -> Any:
        batch = super()._prepare_inputs(inputs)
        if self._noise is None:
            return batch
        key = self._inputs.key(batch)
        noisy = corrupt(self._noise, batch[key], mask_for(batch[key], batch))
        return {**batch, TARGET: self._inputs.target(batch), key: noisy}

    def _for_loss(self, batch: Batch) -> dict[str, Any]:
        """The batch with its target. This waits until here so that a `compute_loss` override can pass it on whole."""
        scale, module = self._scale, self._module
        decoding = Decoding(partial(scale.reconstruction, module), partial(decode, module), scale.activation)
        return {**batch, TARGET: self._inputs.target(batch), DECODING: decoding}

    # ---- The loss ----

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model on the input, and on any other column that its `forward` accepts."""
        batch = {name: value for name, value in batch.items() if name != DECODING}
        batch |= self._inputs.under_other_names(batch)
        key = self._inputs.key(batch)
        batch[key] = in_model_precision(batch[key], model)
        if self._diffusers_kind == "VQModel":
            return run_with_codes(self._module, partial(call_forward, model), batch)
        if self._diffusers_kind == "AutoencoderKL" and self._may_read_latents():
            return run_with_posterior(self._module, partial(call_forward, model), batch)
        return call_forward(model, batch)

    def _may_read_latents(self) -> bool:
        blind = ElementwiseLoss | SSIM | FeatureLoss
        return self._overrides("loss_terms") or not all(isinstance(part, blind) for part in components(self.loss))

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        if own_loss(outputs) is None:
            self._default_loss = self._default_loss or self._scale.default_loss(outputs)
            return self._default_loss(outputs, batch)
        if batch[TARGET] is not batch[self._inputs.key(batch)] and not self._inputs.accepts & {TARGET, "labels"}:
            raise LossError(
                f"The target differs from the input, but {type(self._module).__name__} computes its own loss and never "
                "sees it. Give its forward a `target` argument, or pass the trainer a loss, such as loss=MSE()."
            )
        if has_reconstruction(outputs):
            reconstruction_and_target(outputs, batch)  # the model's own loss may have broadcast
        return named_terms(super()._default_terms(outputs, batch), SOLE_TERM) | logged_scalars(outputs)

    def _own_loss_per(self, batch: Batch) -> str:
        """Integer labels are an unused class here, and have no bearing on what the model's loss is a mean over."""
        return "example"

    def _objective(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
        is_complete = self._step is not None or self._evaluation is not None
        loss, outputs = super()._objective(model, self._for_loss(batch if is_complete else self._complete_batch(batch)))
        if self._step is not None and isinstance(module := self._module, SparseAutoencoder):
            self._idle_steps.observe(module, unpadded(outputs["latent"], batch, ndim=3), counts=self._step[1])
        return loss, outputs

    def _loss_from_func(self, model: nn.Module, batch: Batch, num_items_in_batch: Any) -> tuple[Tensor, Any]:
        return super()._loss_from_func(model, {**batch, "labels": self._inputs.target(batch)}, num_items_in_batch)

    def _skip_step(self, *args: Any, **kwargs: Any) -> None:
        self._idle_steps.forget()
        super()._skip_step(*args, **kwargs)
