"""A language model whose prompts may hold vectors."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import ModelError
from . import prompted_files
from .embeds_as_ids import generate_from_embeds, keep_token_meaning
from .prompt_media import media_arguments
from .prompt_slots import Encoders, as_module, embed_slots

# What `Trainer` and its callbacks look for on a model.
_OF_THE_LM = {
    "activation_checkpointing_disable",
    "activation_checkpointing_enable",
    "config",
    "device",
    "dtype",
    "generation_config",
    "get_input_embeddings",
    "get_output_embeddings",
    "hf_device_map",
    "is_activation_checkpointing",
    "quantization_method",
    "tie_weights",
    "_no_split_modules",  # FSDP reads the layers to wrap from this.
}


class PromptedLM(nn.Module):
    """A causal language model and the encoder that turns a row's vectors into embeddings for it.

    Nothing is frozen for you: call `lm.requires_grad_(False)` to train the encoder alone.

    Args:
        lm: A module with `get_input_embeddings()` whose forward takes `inputs_embeds`. It may be a PEFT model.
        prompt_encoder: A module from vectors `(batch, n, d)` to embeddings `(batch, m, hidden)`. Without one, the
            vectors are used as they are. A dict gives each slot its own, with `prompt_embeds` as the key of `<embeds>`.
    """

    def __init__(self, lm: nn.Module, prompt_encoder: Encoders | None = None) -> None:
        super().__init__()
        if not (isinstance(lm, nn.Module) and hasattr(lm, "get_input_embeddings")):
            raise ModelError(
                f"{type(lm).__name__} has no `get_input_embeddings()`, which is needed to embed the text around the "
                "vectors. Add that method, returning the token embedding module, and accept `inputs_embeds` in forward."
            )
        if any(isinstance(module, PromptedLM) for module in lm.modules()):
            raise ModelError(
                f"The {type(lm).__name__} holds a PromptedLM, whose encoder would never run. Wrap the language model "
                "instead: model.lm = get_peft_model(model.lm, config)."
            )
        self.lm: Any = lm
        self.prompt_encoder = as_module(prompt_encoder)
        # The names of the methods that built this model's prompts in training, in place of `embed_prompt`.
        self.embed_prompt_overrides: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lm, name) if name in _OF_THE_LM else super().__getattr__(name)

    def embed_prompt(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The left-padded `(inputs_embeds, attention_mask)` of the prompts in a batch from `EmbedsCollator`."""
        keep_token_meaning(self.lm)
        table = self.lm.get_input_embeddings()
        text = table(batch["prompt_ids"].to(next(table.parameters()).device))
        return left_padded(*embed_slots(self.prompt_encoder, batch, text))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The language model's forward. Get `inputs_embeds` from `embed_prompt`."""
        if inputs_embeds is not None:
            keep_token_meaning(self.lm, kwargs)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        return self.lm(**{name: value for name, value in inputs.items() if value is not None}, **kwargs)

    @torch.no_grad()
    def generate(self, batch: Mapping[str, Any] | None = None, /, **kwargs: Any) -> Any:
        """The new tokens for a batch from `EmbedsCollator`. Keywords go to the language model's `generate`."""
        if batch is not None:
            kwargs["inputs_embeds"], kwargs["attention_mask"] = self.embed_prompt(batch)
            kwargs |= media_arguments(
                self.lm, batch, kwargs["inputs_embeds"], not prompted_files.overrides_in_class(self)
            )
        if kwargs.get("inputs_embeds") is None:
            return self.lm.generate(**kwargs)
        return generate_from_embeds(self.lm, **kwargs)

    def save_pretrained(self, directory: str | PathLike[str]) -> None:
        """Write a folder that holds everything `from_pretrained` needs."""
        prompted_files.save(self, Path(directory))

    @classmethod
    def from_pretrained(
        cls, directory: str | PathLike[str], *, prompt_encoder: Encoders | None = None, lm: nn.Module | None = None
    ) -> Self:
        """Load a saved model or a checkpoint, in eval mode. What was frozen is frozen again.

        Args:
            directory: A local folder.
            prompt_encoder: An instance to load the weights into, where the encoder's class is your own. For a
                model with several, a dict of those alone.
            lm: The same for the language model, where it is quantized or its class isn't one of transformers'.
        """
        folder = Path(directory)
        model = cls(*prompted_files.build_parts(folder, lm, prompt_encoder))
        prompted_files.load(model, folder)
        return model.eval()


def left_padded(embeds: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's real embeddings to its end, in order, and drop the columns that are then all padding."""
    real = mask.bool()
    width = int(real.sum(dim=1).max())
    order = real.int().argsort(dim=1, stable=True)[:, real.shape[1] - width :]
    real = real.gather(1, order)
    embeds = embeds.gather(1, order[..., None].expand(-1, -1, embeds.shape[-1]))
    return embeds.masked_fill(~real[..., None], 0), real.long()
