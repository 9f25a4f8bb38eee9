"""The sparse autoencoder."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ...errors import SettingError
from ..boundary.hooks import hooks_of
from .bodies import Body
from .plain import Autoencoder, AutoencoderConfig, AutoencoderOutput
from .sparse_products import directions_of, through_fired
from .sparsifiers import BatchTopK, JumpReLU, TopK, first_threshold, top

_ACTIVATIONS = ("top_k", "batch_top_k", "jump_relu")
# With fewer rows, or fewer latents for each that fires, the dense products are as fast.
_FEWEST_ROWS, _FEWEST_LATENTS_PER_FIRED = 256, 16


class SparseAutoencoderConfig(AutoencoderConfig):
    """The fields of `AutoencoderConfig`, with no hidden layer by default, and these.

    Args:
        k: How many latents fire for one example: at most with `top_k`, and otherwise on average.
        activation: `"top_k"`, `"batch_top_k"` or `"jump_relu"`.
        bandwidth: For `jump_relu`, the width around a threshold within which an activation gives it a gradient.
        dead_k: The most dead latents that predict one example's residual, for the `DeadLatents` loss.
        dead_after_steps: A latent is dead once it has not fired for this many optimizer steps.
        input_scale: The encoder gets `(inputs - input_mean) * input_scale`, and the decoder's output is taken back to
            the inputs' units. `AutoencoderTrainer` fits both where this is None, unless a `top_k` model is trained
            on anything but an `ActivationDataset`.
        input_mean: A number for each feature of a vector.
    """

    model_type = "trainersmith_sparse_autoencoder"
    _counts: ClassVar[tuple[str, ...]] = ("latent_size", "k", "dead_k", "dead_after_steps")

    hidden_sizes: list[int] | tuple[int, ...] = ()
    latent_size: int = 1024
    k: int = 32
    dead_k: int = 256
    dead_after_steps: int = 200
    activation: str = "top_k"
    bandwidth: float = 0.5
    input_scale: float | None = None
    input_mean: list[float] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.k > self.latent_size:
            raise SettingError(f"k={self.k} latents can't fire out of latent_size={self.latent_size}. Lower k.")
        if self.activation not in _ACTIVATIONS:
            raise SettingError(f"activation={self.activation!r} is unknown. Use one of {list(_ACTIVATIONS)}.")
        for name in ("bandwidth", "input_scale"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise SettingError(f"{name} takes a number above 0, not {value!r}.")
        if self.input_mean is not None and [len(self.input_mean)] != self.input_shape:
            raise SettingError(f"input_mean has {len(self.input_mean)} numbers, but input_shape is {self.input_shape}.")


class UnitNormLinear(nn.Linear):
    """Each input's direction has length 1, so that a latent's size can't hide in the decoder."""

    def forward(self, latents: Tensor) -> Tensor:
        return F.linear(latents / self.weight.norm(dim=0).clamp_min(1e-8), self.weight, self.bias)


class SparseAutoencoder(Autoencoder):
    """Only about `k` latents fire for each example.

    The buffer `idle_steps` counts the optimizer steps since each latent last fired. `AutoencoderTrainer` keeps it up
    to date.
    """

    config_class: Any = SparseAutoencoderConfig
    idle_steps: Tensor
    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, config: SparseAutoencoderConfig) -> None:
        # The scale is fitted into the config, and must not pass to the next model that is built from it.
        super().__init__(copy.deepcopy(config))
        self.register_load_state_dict_pre_hook(_take_scale)  # type: ignore[no-untyped-call]

    def forward(self, inputs: Tensor) -> AutoencoderOutput:  # type: ignore[override]
        """Reconstruct a batch, and let the dead latents try for the rest."""
        self._check_shape(inputs)
        scaled, dead = (inputs - self.input_mean) * self.input_scale, self.idle_steps >= self.config.dead_after_steps
        skips_zeros = self._can_skip_zeros(inputs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not skips_zeros):
            activations = self.encoder(scaled).relu()
            latent = self._sparsified(activations, inputs)
            # Asking waits for the device, but saves a second pass through the decoder.
            revived = top(activations * dead, min(self.config.dead_k, self.config.latent_size)) if dead.any() else None
        if skips_zeros:
            encoder, decoder = self.encoder[0], self.decoder[0]
            directions = directions_of(decoder)
            latent, decoded = through_fired(scaled, latent, encoder, directions)
            outputs = self._activated(
                decoded + decoder.get_parameter("bias"), inputs, latent=self.fired(latent), dead=dead
            )
        else:
            outputs = self._output(latent := self.fired(latent), inputs, latent=latent, dead=dead)

        if revived is None:
            outputs["dead_reconstruction"] = outputs["logits"] * 0
        elif skips_zeros:
            outputs["dead_reconstruction"] = through_fired(scaled, revived, encoder, directions)[1] / self.input_scale
        else:
            added = self.decode(revived) - self.decode(torch.zeros_like(revived[:1]))
            outputs["dead_reconstruction"] = added[..., : inputs.shape[-1]]
        if isinstance(self.activation, JumpReLU):
            outputs["l0"] = self.activation.count(activations)
        return outputs

    def encode(self, inputs: Tensor) -> Tensor:
        """The latents, most of them zero."""
        self._check_shape(inputs)
        activations = self.encoder((inputs - self.input_mean) * self.input_scale).relu()
        latent: Tensor = self.fired(self._sparsified(activations, inputs))
        return latent

    def _set_scale(self, scale: float | None, mean: Sequence[float] | None) -> None:
        self.config.input_scale, self.config.input_mean = scale, mean and list(mean)
        self.input_scale.fill_(scale or 1.0)
        self.input_mean.copy_(torch.tensor(mean or 0.0, dtype=torch.float64))
        self._register_scale(self.input_scale, self.input_mean)

    def _register_scale(self, scale: Tensor, mean: Tensor) -> None:
        # An unscaled model saves neither, so that it still reads the weights of releases that had no scale.
        is_scaled = self.config.input_scale is not None or self.config.input_mean is not None
        self.register_buffer("input_scale", scale, persistent=is_scaled)
        self.register_buffer("input_mean", mean, persistent=is_scaled)

    def _sparsified(self, activations: Tensor, inputs: Tensor) -> Tensor:
        # The collator pads sequences with zeros, which must not take a share of a batch's latents.
        is_sequence = len(self.config.input_shape) == 1 and inputs.ndim > 2
        latent: Tensor = self.activation(activations, self.config.k, inputs.ne(0).any(-1) if is_sequence else None)
        return latent

    def _activated(self, logits: Tensor, like: Tensor | None, **fields: Tensor) -> AutoencoderOutput:
        # An output activation sets the units itself.
        is_in_units = self.config.output_activation is None
        return super()._activated(
            logits / self.input_scale + self.input_mean if is_in_units else logits, like, **fields
        )

    def _can_skip_zeros(self, inputs: Tensor) -> bool:
        """Whether the layers are known to be only products, so that those with a latent of 0 can be left out."""
        # Finding the latents that fired would wait for any other device.
        if inputs.device.type != "cpu" or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return False
        config, modules = self.config, [*self.encoder.modules(), *self.decoder.modules(), self.activation]
        stock = [[Body, nn.Linear, Body, UnitNormLinear, kind] for kind in (TopK, BatchTopK)]
        is_stock = type(self) is SparseAutoencoder and list(map(type, modules)) in stock and not hooks_of(None)
        is_stock = is_stock and not any(hooks_of(each) or "forward" in vars(each) for each in modules)
        pays = len(inputs) >= _FEWEST_ROWS and config.latent_size >= _FEWEST_LATENTS_PER_FIRED * config.k
        return is_stock and pays and inputs.ndim == 2 and inputs.itemsize >= 4 and config.output_activation is None

    def _build(self) -> None:
        super()._build()
        config = self.config
        self.activation: nn.Module = TopK() if config.activation == "top_k" else BatchTopK()
        if config.activation == "jump_relu":
            self.activation = JumpReLU(config.latent_size, config.bandwidth)
        self.fired = nn.Identity()  # Here the trainer sees the latents, whatever wraps the model.
        self.decoder[0] = UnitNormLinear(config.latent_size, len(self.decoder.get_parameter("0.weight")))
        self.register_buffer("idle_steps", torch.zeros(config.latent_size, dtype=torch.long))
        self._register_scale(torch.ones(()), torch.zeros(config.input_shape if len(config.input_shape) == 1 else ()))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, BatchTopK):
            init.zeros_(module.threshold)
        if isinstance(module, JumpReLU):
            module.start_at(first_threshold(self.config.k, self.config.latent_size))
        if module is self:
            init.zeros_(self.idle_steps)
            self._set_scale(self.config.input_scale, self.config.input_mean)
            # Starting each latent's direction at the one it detects prevents most deaths.
            if not self.config.hidden_sizes:
                init.copy_(self.decoder.get_parameter("0.weight"), next(self.encoder.parameters()).T)


def _take_scale(model: SparseAutoencoder, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give `model` the scale of the weights that it is about to load, or none if they had none."""
    scale, mean = state_dict.get(f"{prefix}input_scale"), state_dict.get(f"{prefix}input_mean")
    if scale is None or mean is None:
        if f"{prefix}idle_steps" in state_dict:
            model._set_scale(None, None)
    elif mean.shape == model.input_mean.shape:
        is_same = float(scale) == float(model.input_scale) and mean.tolist() == model.input_mean.tolist()
        # The config's own numbers have more digits.
        if model.config.input_scale is None or not is_same:
            model._set_scale(float(scale), mean.tolist() if mean.ndim else None)
