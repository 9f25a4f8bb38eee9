"""The top-k sparse autoencoder."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ...errors import SettingError
from .plain import Autoencoder, AutoencoderConfig, AutoencoderOutput


class SparseAutoencoderConfig(AutoencoderConfig):
    """The fields of `AutoencoderConfig`, with no hidden layer by default, and three more.

    Args:
        k: The most latents that fire for one example.
        dead_k: The most dead latents that predict one example's residual, for the `DeadLatents` loss.
        dead_after_steps: A latent is dead once it has not fired for this many optimizer steps.
    """

    model_type = "trainersmith_sparse_autoencoder"
    _counts: ClassVar[tuple[str, ...]] = ("latent_size", "k", "dead_k", "dead_after_steps")

    hidden_sizes: list[int] | tuple[int, ...] = ()
    latent_size: int = 1024
    k: int = 32
    dead_k: int = 256
    dead_after_steps: int = 200

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.k > self.latent_size:
            raise SettingError(f"k={self.k} latents can't fire out of latent_size={self.latent_size}. Lower k.")


class UnitNormLinear(nn.Linear):
    """Each input's direction has length 1, so that a latent's size can't hide in the decoder."""

    def forward(self, latents: Tensor) -> Tensor:
        return F.linear(latents / self.weight.norm(dim=0).clamp_min(1e-8), self.weight, self.bias)


class TopK(nn.Module):
    """Keeps the `k` largest latents. As a module, it lets the trainer see them fire, whatever wraps the model."""

    def forward(self, activations: Tensor, k: int) -> Tensor:
        return _top(activations, k)


class SparseAutoencoder(Autoencoder):
    """Only the `k` largest latents fire.

    Gao et al. (2024), Scaling and Evaluating Sparse Autoencoders. The buffer `idle_steps` counts the optimizer steps
    since each latent last fired. `AutoencoderTrainer` keeps it up to date.
    """

    config_class: Any = SparseAutoencoderConfig
    idle_steps: Tensor

    def forward(self, inputs: Tensor) -> AutoencoderOutput:
        """Reconstruct a batch, and let the dead latents try for the rest."""
        activations = self._run_encoder(inputs).relu()
        latent = self.top_k(activations, self.config.k)
        dead = self.idle_steps >= self.config.dead_after_steps
        outputs = self._output(latent, inputs, latent=latent, dead=dead)
        # Asking waits for the device, but saves a second pass through the decoder.
        if dead.any():
            revived = _top(activations * dead, min(self.config.dead_k, self.config.latent_size))
            added = self.decode(revived) - self.decode(torch.zeros_like(revived[:1]))
            outputs["dead_reconstruction"] = added[..., : inputs.shape[-1]]
        else:
            outputs["dead_reconstruction"] = outputs["logits"] * 0
        return outputs

    def encode(self, inputs: Tensor) -> Tensor:
        """The latents, all but `k` of them zero."""
        latent: Tensor = self.top_k(self._run_encoder(inputs).relu(), self.config.k)
        return latent

    def _build(self) -> None:
        super()._build()
        self.top_k = TopK()
        self.decoder[0] = UnitNormLinear(self.config.latent_size, len(self.decoder.get_parameter("0.weight")))
        self.register_buffer("idle_steps", torch.zeros(self.config.latent_size, dtype=torch.long))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            init.zeros_(self.idle_steps)
            # Starting each latent's direction at the one it detects prevents most deaths.
            if not self.config.hidden_sizes:
                init.copy_(self.decoder.get_parameter("0.weight"), next(self.encoder.parameters()).T)


def _top(activations: Tensor, k: int) -> Tensor:
    values, indices = activations.topk(k, dim=-1, sorted=False)
    return torch.zeros_like(activations).scatter(-1, indices, values)
