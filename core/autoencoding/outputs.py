"""From what a model returns to a reconstruction on the data's scale, and to the loss that suits it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...errors import ModelError, SettingError
from ...losses.autoencoding import TARGET, declared_reconstruction, find, logits_of
from ...losses.base import Batch, Loss, components
from ...losses.latent import KL, ImportanceWeighted
from ...losses.precision import widened
from ...losses.quantization import Codebook, Commitment
from ...losses.reconstruction import BCE, MSE, ElementwiseLoss, Likelihood
from ...losses.sparsity import DeadLatents
from ...losses.term import Term
from ...models.autoencoders.plain import OUTPUT_ACTIVATIONS, Autoencoder
from .inputs import in_model_precision


class OutputScale:
    """What the loss and the settings say about the model's output.

    Args:
        loss: The trainer's `loss=`.
        activation: The setting `output_activation`.
        model: The model, whose config may have an activation of its own.
    """

    def __init__(self, loss: object, activation: str | None, model: nn.Module) -> None:
        if activation not in (None, *OUTPUT_ACTIVATIONS):
            raise SettingError(f"output_activation={activation!r} is unknown. Use one of {list(OUTPUT_ACTIVATIONS)}.")
        parts = list(components(loss))
        stated = [part.likelihood for part in parts if isinstance(part, ImportanceWeighted)]
        on_logits = "bernoulli" in stated or any(isinstance(part, BCE) and part.from_logits for part in parts)
        built_in = model.config.output_activation if isinstance(model, Autoencoder) else None
        if on_logits and "tanh" in (activation, built_in):
            raise SettingError("BCE on logits implies a sigmoid, but output_activation is 'tanh'. Change one of them.")
        self._declared = activation
        self.activation = activation or built_in or ("sigmoid" if on_logits else None)
        is_binary = on_logits or any(isinstance(part, BCE) for part in parts)
        is_distance = bool(stated) or any(isinstance(part, ElementwiseLoss) for part in parts)
        is_binary = is_binary or (self.activation == "sigmoid" and not is_distance)
        self.likelihood: Likelihood = "bernoulli" if is_binary else "gaussian"

    def reconstruction(self, model: nn.Module, outputs: Any, batch: Batch) -> Tensor:
        """The reconstruction on the data's scale, and for a masked autoencoder, as an image."""
        value = declared_reconstruction(outputs)
        if find(outputs, "reconstruction") is None:
            activation = self.activation
        else:
            activation = self._declared if logits_of(outputs) is None else None
        if value.ndim == 3 and TARGET in batch and batch[TARGET].ndim == 4 and hasattr(model, "unpatchify"):
            value = _unpatchified(model, value, batch[TARGET])
        return value if activation is None else OUTPUT_ACTIVATIONS[activation](widened(value))

    def default_loss(self, outputs: Any) -> Loss:
        """For a model that returns no loss: MSE, and whatever else its outputs need in order to train."""
        if has_posterior(outputs):
            # A mean over pixels would be so small beside the KL term that the posterior collapses.
            return (BCE() if self.likelihood == "bernoulli" else MSE(reduction="sum")) + KL()
        if find(outputs, "commit_loss") is not None:
            return MSE() + _commit_loss
        if find(outputs, "quantized") is not None and find(outputs, "latent") is not None:
            return MSE() + Codebook() + Commitment()
        return MSE() if find(outputs, "dead_reconstruction") is None else MSE() + DeadLatents()


def has_posterior(outputs: Any) -> bool:
    return find(outputs, "mean") is not None and find(outputs, "logvar") is not None


def has_reconstruction(outputs: Any) -> bool:
    return find(outputs, "reconstruction") is not None or logits_of(outputs) is not None


def logged_scalars(outputs: Any) -> dict[str, Term]:
    """The scalars that a model returns beside its loss, such as `kl`, as terms that are only logged."""
    entries = outputs.items() if isinstance(outputs, Mapping) else ()
    scalars = {name: value for name, value in entries if isinstance(value, Tensor) and value.ndim == 0}
    return {name.removesuffix("_loss"): Term(value, weight=0.0) for name, value in scalars.items() if name != "loss"}


def decode(model: nn.Module, latents: Tensor, like: Any) -> Any:
    """Outputs for `latents`. A bare tensor from the decoder is given the meaning that it has in `like`."""
    latents = in_model_precision(latents, model)
    if isinstance(model, Autoencoder):
        return model._decode_outputs(latents)
    decoder = getattr(model, "decode", None) or getattr(model, "decoder", None)
    if decoder is None or hasattr(model, "unpatchify"):
        raise ModelError(
            f"{type(model).__name__} can't decode latents alone. Give it a `decode` method or a `decoder` module that "
            "takes them."
        )
    decoded = decoder(latents)
    return {"reconstruction": decoded} if isinstance(decoded, Tensor) and logits_of(like) is None else decoded


@contextmanager
def recording(module: nn.Module | None) -> Iterator[list[tuple[Any, Any]]]:
    """The arguments and the result of each call of `module`."""
    calls: list[tuple[Any, Any]] = []
    if module is None:
        yield calls
        return
    with module.register_forward_hook(lambda _, arguments, result: calls.append((arguments, result))):
        yield calls


def _commit_loss(outputs: Any, batch: Batch) -> dict[str, Term]:
    """diffusers' `VQModel` returns its codebook and commitment losses as one."""
    return {"commit": Term(outputs["commit_loss"])}


def _unpatchified(model: Any, patches: Tensor, target: Tensor) -> Tensor:
    if getattr(getattr(model, "config", None), "norm_pix_loss", False):
        # Such a model predicts each patch less its mean and over its deviation, and leaves those to the target.
        variance, mean = (f(model.patchify(target, True), -1, keepdim=True) for f in (Tensor.var, Tensor.mean))
        patches = patches * (variance + 1e-6).sqrt() + mean
    image: Tensor = model.unpatchify(patches)
    return image
