"""Generation from a module's `forward` alone."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ...errors import ModelError
from ..scoring.outputs import read_logits


def accepts(function: Callable[..., Any], name: str, by_name: bool = False) -> bool:
    """Whether `function` takes the keyword `name`; with `by_name`, `**kwargs` doesn't count."""
    parameters = inspect.signature(function).parameters
    return name in parameters or (not by_name and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))


def prompt_key(inputs: Mapping[str, Tensor]) -> str:
    """The entry of `inputs` that holds the prompt."""
    return "inputs_embeds" if inputs.get("inputs_embeds") is not None else "input_ids"


def padded_right(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`values` and `mask` with each row's padding moved to its end."""
    order = (mask == 0).int().argsort(dim=1, stable=True)
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    return values[rows, order], mask[rows, order]


def embed_tokens(module: Any, ids: Tensor) -> Tensor:
    """The vectors that follow an embedding prompt."""
    if not hasattr(module, "get_input_embeddings"):
        raise ModelError(
            f"{type(module).__name__} is given its prompt as inputs_embeds, so the tokens that follow must be embedded "
            "too. Give it a get_input_embeddings() method that returns its token embedding."
        )
    vectors: Tensor = module.get_input_embeddings()(ids)
    return vectors


class Uncached:
    """A batch of prompts, and the logits that a module gives for what follows them.

    Padding goes last, where a causal module can't see it, so that each row gets what it would get alone whether or
    not the module knows about positions.
    """

    def __init__(self, module: Any, inputs: Mapping[str, Tensor], encoder_decoder: bool) -> None:
        self.module, self.encoder_decoder, self.key = module, encoder_decoder, prompt_key(inputs)
        self.prompts, self.mask = inputs[self.key], inputs["attention_mask"]
        self.encoded: Any = None

    def logits(self, rows: Tensor, new_ids: Tensor, count: int = 1) -> Tensor:
        """The logits at the last `count` places of each prompt in `rows` followed by its `new_ids`."""
        if self.encoder_decoder:
            return read_logits(self.module(**self._encoder_inputs(rows), decoder_input_ids=new_ids))[:, -count:]

        new = new_ids if self.key == "input_ids" else embed_tokens(self.module, new_ids).to(self.prompts.dtype)
        mask = torch.cat([self.mask[rows], self.mask.new_ones(new_ids.shape)], dim=1)
        values, mask = padded_right(torch.cat([self.prompts[rows], new], dim=1), mask)
        lengths = mask.sum(dim=1).long()
        width = int(lengths.max())
        logits = read_logits(self.module(**self._inputs(self.module, values[:, :width], mask[:, :width])))
        # Counted from the end, because a soft prompt adds columns in front.
        places = (lengths - width)[:, None] + torch.arange(-count, 0, device=lengths.device)
        return logits[torch.arange(len(rows), device=lengths.device)[:, None], places]

    def _inputs(self, module: Any, values: Tensor, mask: Tensor) -> dict[str, Any]:
        inputs = {self.key: values}
        return inputs | {"attention_mask": mask} if accepts(module.forward, "attention_mask") else inputs

    def _encoder_inputs(self, rows: Tensor) -> dict[str, Any]:
        inputs = self._inputs(self.module, self.prompts[rows], self.mask[rows])
        if hasattr(self.module, "get_encoder") and accepts(self.module.forward, "encoder_outputs", by_name=True):
            if self.encoded is None:
                encoder = self.module.get_encoder()
                self.encoded = encoder(**self._inputs(encoder, self.prompts, self.mask))
            inputs["encoder_outputs"] = _take(self.encoded, rows)
        return inputs


def _take(outputs: Any, rows: Tensor) -> Any:
    if isinstance(outputs, Tensor):
        return outputs[rows]
    if isinstance(outputs, Mapping):
        return type(outputs)(**{name: _take(value, rows) for name, value in outputs.items()})
    return tuple(_take(value, rows) for value in outputs) if isinstance(outputs, tuple | list) else outputs


class ForwardOnly(PreTrainedModel, GenerationMixin):
    """Presents `Uncached` prompts as a transformers model, so that upstream's `generate` can continue them."""

    def __init__(self, prompts: Uncached) -> None:
        config = PreTrainedConfig()
        config.num_hidden_layers = 1
        super().__init__(config)
        self.prompts, self.start = prompts, 0
        # Upstream reads a model's device from its parameters.
        self.anchor = nn.Parameter(torch.empty(0, device=prompts.mask.device), requires_grad=False)
        if isinstance(defaults := getattr(prompts.module, "generation_config", None), GenerationConfig):
            self.generation_config = defaults

    def generation_inputs(self, config: GenerationConfig) -> dict[str, Tensor]:
        """What to pass to `generate`. `rows` follows each row through beams and dropping."""
        prompts, mask = self.prompts, self.prompts.mask
        rows, ones = torch.arange(len(mask), device=mask.device), torch.ones_like(mask[:, :1])
        first_new = rows.new_zeros(1, 0)
        if prompts.encoder_decoder:
            inputs = {"input_ids": ones * config.decoder_start_token_id, "attention_mask": ones}
            first_new = inputs["input_ids"][:1]
        elif prompts.key == "input_ids":
            inputs, self.start = {"input_ids": prompts.prompts, "attention_mask": mask}, mask.shape[1]
        else:
            inputs = {"inputs_embeds": prompts.prompts, "attention_mask": mask}
        if (config.num_beams or 1) > 1:
            self.config.vocab_size = prompts.logits(rows[:1], first_new).shape[-1]
        return inputs | {"rows": rows}

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, rows: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        return {"input_ids": input_ids, "rows": rows}

    def forward(self, input_ids: Tensor, rows: Tensor, attention_mask: None = None, **_: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.prompts.logits(rows, input_ids[:, self.start :]))
