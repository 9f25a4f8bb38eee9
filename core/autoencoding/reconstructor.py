"""One autoencoder under one loss: how it is called, and what its outputs mean."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import LossError
from ...losses.adversarial import Adversarial
from ...losses.autoencoding import DECODING, TARGET, Decoding, reconstruction_and_target
from ...losses.base import Batch, Loss, components
from ...losses.perceptual import SSIM, FeatureLoss
from ...losses.reconstruction import ElementwiseLoss
from ...losses.term import Term
from ..forward import call_forward
from ..objective.own_loss import own_loss, own_term
from ..objective.terms import SOLE_TERM
from .diffusers_models import diffusers_kind, run_with_codes, run_with_posterior
from .inputs import ModelInputs, in_model_precision
from .outputs import OutputScale, decode, has_reconstruction, logged_scalars


class Reconstructor:
    """
    Args:
        module: The user's own module, under any engine or adapter.
        loss: The trainer's `loss=`.
        settings: The trainer's arguments, with our defaults.
    """

    def __init__(self, module: nn.Module, loss: object, settings: Any) -> None:
        self.module, self.loss, self.settings = module, loss, settings
        self.inputs = ModelInputs(module, settings)
        self.scale = OutputScale(loss, settings.output_activation, module)
        self.diffusers_kind = diffusers_kind(module)
        self._default_loss: Loss | None = None

    def for_loss(self, batch: Batch) -> dict[str, Any]:
        """The batch with its target, added this late so that a `compute_loss` override can pass a batch on whole."""
        decoding = Decoding(self.reconstruction, partial(decode, self.module), self.scale.activation)
        return {**batch, TARGET: self.inputs.target(batch), DECODING: decoding}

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
        return call_forward(model, batch)

    def reconstruction(self, outputs: Any, batch: Batch) -> Tensor:
        """The reconstruction on the data's scale."""
        return self.scale.reconstruction(self.module, outputs, batch)

    def default_terms(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        """The model's own loss, or else the one that suits its outputs."""
        if own_loss(outputs) is None:
            self._default_loss = self._default_loss or self.scale.default_loss(outputs)
            return self._default_loss(outputs, batch)
        if batch[TARGET] is not batch[self.inputs.key(batch)] and not self.inputs.accepts & {TARGET, "labels"}:
            raise LossError(
                f"The target differs from the input, but {type(self.module).__name__} computes its own loss and never "
                "sees it. Give its forward a `target` argument, or pass the trainer a loss, such as loss=MSE()."
            )
        if has_reconstruction(outputs):
            reconstruction_and_target(outputs, batch)  # This names shapes that the model's own loss would broadcast.
        term = own_term(self.module, outputs, batch, "example", replicas=self.settings.n_gpu)
        return {SOLE_TERM: term, **logged_scalars(outputs)}

    def _loss_reads_latents(self) -> bool:
        return not all(
            isinstance(part, ElementwiseLoss | SSIM | FeatureLoss | Adversarial) for part in components(self.loss)
        )
