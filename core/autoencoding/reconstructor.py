"""One autoencoder under one loss: how it is called, and what its outputs mean."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import LossError, ModelError
from ...losses.adversarial import Adversarial
from ...losses.autoencoding import (
    DECODING,
    TARGET,
    Decoding,
    declared_reconstruction,
    logits_of,
    reconstruction_and_target,
)
from ...losses.base import Batch, Loss, components
from ...losses.latent import KL, ImportanceWeighted
from ...losses.perceptual import SSIM, FeatureLoss
from ...losses.precision import widened
from ...losses.reconstruction import ElementwiseLoss
from ...losses.term import Term
from ...models.autoencoders.plain import OUTPUT_ACTIVATIONS, Autoencoder
from ..model.forward import call_forward
from ..objective.own_loss import own_loss
from ..objective.terms import SOLE_TERM
from .dead_latents import sparse_autoencoders_in
from .description import Description
from .diffusers_models import diffusers_kind, run_with_codes, run_with_posterior
from .inputs import ModelInputs, in_model_precision
from .noise import without_noise
from .outputs import OutputScale, WithPosterior, decode, has_reconstruction, logged_scalars, may_hold_posterior
from .torch_modes import SigmoidWatch

logger = logging.getLogger(__name__)


class Reconstructor:
    """
    Args:
        module: The user's own module, under any engine or adapter.
        loss: The trainer's `loss=`.
        settings: The trainer's arguments, with our defaults.
        description: What the run has settled about its outputs and its default loss.
    """

    def __init__(self, module: nn.Module, loss: object, settings: Any, description: Description) -> None:
        self.module, self.loss, self.settings = module, loss, settings
        self.inputs = ModelInputs(module, settings)
        self.scale = OutputScale(loss, settings.output_activation, module, description.logits_activation)
        self.diffusers_kind = diffusers_kind(module)
        self.sparse_parts = sparse_autoencoders_in(module)
        self._kl_weight = description.kl_weight
        self._default_loss: Loss | None = None
        self._reads_posterior = any(isinstance(part, KL | ImportanceWeighted) for part in components(loss))
        # The ready-made models are known to return logits, and a compiled one would be traced again.
        is_known = isinstance(module, Autoencoder) or settings.torch_compile
        self._checks_sigmoid = self.scale.activation == "sigmoid" and not is_known

    def for_loss(self, batch: Batch) -> dict[str, Any]:
        """The batch with its target, added this late so that a `compute_loss` override can pass a batch on whole."""
        if DECODING in batch:
            return dict(batch)
        target, patches = self.inputs.target(batch), self.inputs.patches
        has_own_target = target is not batch[self.inputs.key(batch)]
        decoding = Decoding(
            self.reconstruction, partial(decode, self.module, dict(batch)), self.scale.activation, has_own_target
        )
        return {**batch, TARGET: target if patches is None else patches.target(target), DECODING: decoding}

    def for_probe(self, batch: Batch) -> dict[str, Any]:
        """The columns that the model gets, whether or not the batch has been through `for_loss` or the noise."""
        return {name: value for name, value in self.for_loss(without_noise(batch)).items() if name != DECODING}

    def run(self, model: nn.Module, batch: Batch, has_own_terms: bool) -> Any:
        """Call `model` on the input, and on any other column that its `forward` accepts."""
        batch = {name: value for name, value in batch.items() if name != DECODING}
        batch |= self.inputs.under_other_names(batch)
        key = self.inputs.key(batch)
        batch[key] = in_model_precision(batch[key], model)
        if self.diffusers_kind == "VQModel":
            return run_with_codes(self.module, partial(call_forward, model), batch)
        if self.diffusers_kind == "AutoencoderKL" and (has_own_terms or self._loss_reads_latents()):
            return run_with_posterior(self.module, partial(call_forward, model), batch)
        outputs = self._run_checking_sigmoid(model, batch) if self._checks_sigmoid else call_forward(model, batch)
        return WithPosterior(outputs) if self._reads_posterior and may_hold_posterior(outputs) else outputs

    def reconstruction(self, outputs: Any, batch: Batch) -> Tensor:
        """The reconstruction on the data's scale. A masked autoencoder's patches are put together."""
        value, activation = declared_reconstruction(outputs), self.scale.activation_for(outputs)
        if self.inputs.patches is not None and value.ndim == 3 and TARGET in batch:
            value = self.inputs.patches.assemble(value, batch)
        return value if activation is None else OUTPUT_ACTIVATIONS[activation](widened(value))

    def default_terms(self, outputs: Any, batch: Batch, own_term: Callable[[Any, Batch], Term]) -> dict[str, Term]:
        """The model's own loss, or else the one that suits its outputs."""
        if own_loss(outputs) is None:
            if self._default_loss is None and may_hold_posterior(outputs):
                logger.warning(
                    f"{type(self.module).__name__} returns a tuple, of which only the first part is trained, with no "
                    "KL term. If it is (reconstruction, mean, logvar), pass loss=MSE(reduction='sum') + KL(), or "
                    "return a dict with those names."
                )
            self._default_loss = self._default_loss or self.scale.default_loss(
                outputs, self._kl_weight, self.sparse_parts
            )
            return self._default_loss(outputs, batch)
        if batch[DECODING].has_own_target and not self.inputs.accepts & {TARGET, "labels"}:
            raise LossError(
                f"The target differs from the input, but {type(self.module).__name__} computes its own loss and never "
                "sees it. Give its forward a `target` argument, or pass the trainer a loss, such as loss=MSE()."
            )
        if has_reconstruction(outputs):
            reconstruction_and_target(outputs, batch)  # This names shapes that the model's own loss would broadcast.
        return {SOLE_TERM: own_term(outputs, batch), **logged_scalars(outputs)}

    def _run_checking_sigmoid(self, model: nn.Module, batch: Batch) -> Any:
        with SigmoidWatch() as sigmoids:
            outputs = call_forward(model, batch)
        # A loss on logits reads `logits` even where the model names a `reconstruction` too.
        logits = logits_of(outputs)
        if logits is not None and sigmoids.produced(logits):
            raise ModelError(
                f"{type(self.module).__name__} ends in a sigmoid, and its loss or `output_activation` would apply a "
                "second. Remove the model's, or use BCE(from_logits=False) and leave `output_activation` unset."
            )
        self._checks_sigmoid = False
        return outputs

    def _loss_reads_latents(self) -> bool:
        return not all(
            isinstance(part, ElementwiseLoss | SSIM | FeatureLoss | Adversarial) for part in components(self.loss)
        )
