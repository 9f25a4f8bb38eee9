"""Generation from a module's `forward` alone."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ...errors import ModelError
from ..deferred.tensor import recipe_of
from ..forward import forward_parameters
from ..scoring.outputs import read_logits
from ..shortcuts.cached import Cached
from ..shortcuts.stock import why_not_stock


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
    return values[rows.to(values.device), order.to(values.device)], mask[rows, order]


def embed_tokens(module: Any, ids: Tensor) -> Tensor:
    """The vectors that follow an embedding prompt."""
    if not hasattr(module, "get_input_embeddings"):
        raise ModelError(
            f"{type(module).__name__} is given its prompt as inputs_embeds, so the tokens that follow must be embedded "
            "too. Give it a get_input_embeddings() method that returns its token embedding."
        )
    vectors: Tensor = module.get_input_embeddings()(ids)
    return vectors


class Sequences:
    """A batch of prompts, and the logits that a module's forward gives for what follows them.

    The forward always gets each row whole. Padding goes last, where a causal module can't see it, so that each row gets
    what it would get alone whether or not the module knows about positions.

    Args:
        cached: The shortcuts that are installed on the module. They are told how each call continues the last.
    """

    def __init__(self, module: Any, inputs: Mapping[str, Tensor], encoder_decoder: bool, cached: Cached | None) -> None:
        self.module, self.encoder_decoder, self.key, self.cached = module, encoder_decoder, prompt_key(inputs), cached
        self.prompts, self.mask = inputs[self.key], inputs["attention_mask"]
        self.encoded: Any = None
        self._real = self.mask.bool().cpu()
        self._takes_mask = accepts(module.forward, "attention_mask")
        self._stock_arguments = forward_parameters(module) if why_not_stock(module) is None else {}

    def logits(self, rows: Tensor, new_ids: Tensor, parents: Tensor | None = None, count: int = 1) -> Tensor:
        """The logits at the last `count` places of each prompt in `rows` followed by its `new_ids`.

        `rows` is on the host, as is `parents`, which gives for each row the row of the last call that it continues.
        """
        on_device = rows.to(self.mask.device)
        if self.encoder_decoder:
            inputs = self._encoder_inputs(on_device) | {"decoder_input_ids": new_ids}
            real, mask = torch.ones(new_ids.shape, dtype=torch.bool), None
        else:
            new = new_ids if self.key == "input_ids" else embed_tokens(self.module, new_ids).to(self.prompts.dtype)
            real = torch.cat([self._real[rows], torch.ones(new_ids.shape, dtype=torch.bool)], dim=1)
            values, real = padded_right(torch.cat([self.prompts[on_device], new], dim=1), real)
            real = real[:, real.any(0)]
            inputs = {self.key: values[:, : real.shape[1]]}
            mask = real.long().to(self.mask.device)
            inputs |= {"attention_mask": mask} if self._takes_mask else {}
        # Counted from the end, because a soft prompt adds columns in front.
        columns = (real.sum(1) - real.shape[1])[:, None] + torch.arange(-count, 0)
        # Where the logits can't be deferred, this keeps a stock model from computing them for the whole prompt.
        savings = {"logits_to_keep": -int(columns.min()), "use_cache": False}
        inputs |= {name: value for name, value in savings.items() if name in self._stock_arguments}
        if self.cached is not None:
            self.cached.next_step(None if self.encoder_decoder else real, mask, parents)
        logits = recipe_of(read_logits(self.module(**inputs)))
        places = torch.arange(1, len(rows) + 1)[:, None] * logits.positions[1] + columns
        return logits.rows(places.flatten()).view(*places.shape, -1)

    def _encoder_inputs(self, rows: Tensor) -> dict[str, Any]:
        inputs = self._inputs(self.module, self.prompts[rows], self.mask[rows])
        # Virtual tokens are added on the way to the encoder, so it can't be called directly.
        has_virtual_tokens = getattr(getattr(self.module, "active_peft_config", None), "is_prompt_learning", False)
        takes_outputs = "encoder_outputs" in forward_parameters(self.module) and not has_virtual_tokens
        if takes_outputs and hasattr(self.module, "get_encoder"):
            if self.encoded is None:
                encoder = self.module.get_encoder()
                self.encoded = encoder(**self._inputs(encoder, self.prompts, self.mask))
            inputs["encoder_outputs"] = _take(self.encoded, rows)
        return inputs

    def _inputs(self, module: Any, values: Tensor, mask: Tensor) -> dict[str, Any]:
        inputs = {self.key: values}
        return inputs | {"attention_mask": mask} if accepts(module.forward, "attention_mask") else inputs


def _take(outputs: Any, rows: Tensor) -> Any:
    if isinstance(outputs, Tensor):
        return outputs[rows]
    if isinstance(outputs, Mapping):
        return type(outputs)(**{name: _take(value, rows) for name, value in outputs.items()})
    return tuple(_take(value, rows) for value in outputs) if isinstance(outputs, tuple | list) else outputs


class ForwardOnly(PreTrainedModel, GenerationMixin):
    """Presents `Sequences` as a transformers model, so that upstream's `generate` can continue them."""

    def __init__(self, prompts: Sequences) -> None:
        config = PreTrainedConfig()
        config.num_hidden_layers = 1
        super().__init__(config)
        self.prompts, self.start = prompts, 0
        # Upstream reads a model's device from its parameters.
        self.anchor = nn.Parameter(torch.empty(0, device=prompts.mask.device), requires_grad=False)
        self._last: Tensor | None = None

    def generation_inputs(self, config: GenerationConfig) -> dict[str, Tensor]:
        """What to pass to `generate`. `rows` follows each row through a beam search."""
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
            self.config.vocab_size = prompts.logits(rows[:1].cpu(), first_new).shape[-1]
        return inputs | {"rows": rows}

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, rows: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        return {"input_ids": input_ids, "rows": rows}

    def forward(self, input_ids: Tensor, rows: Tensor, attention_mask: None = None, **_: Any) -> CausalLMOutput:
        # A beam search doesn't say which beam each one grew from, so that is found from the tokens.
        new_ids = input_ids[:, self.start :]
        last, self._last, parents = self._last, torch.cat([rows[:, None], new_ids], dim=1).cpu(), None
        if last is not None and last.shape[1] + 1 == self._last.shape[1]:
            parents = (self._last[:, None, :-1] == last).all(-1).int().argmax(1)
        return CausalLMOutput(logits=self.prompts.logits(self._last[:, 0], new_ids, parents))
