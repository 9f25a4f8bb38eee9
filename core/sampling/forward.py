"""Generation from a module's `forward` alone."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ...collators.columns import SIZES
from ...losses.base import Batch
from ..fast.cached import Cached
from ..fast.deferred.reading import rows_at
from ..fast.packed_attention import without_cudnn
from ..model.forward import forward_parameters, read_logits
from ..model.stock import why_not_stock
from ..prompting.prompt import DECODER_IDS, Prompt

Announce = Callable[[Batch, Sequence[int]], None]


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` takes the keyword `name`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class Continuations:
    """A batch of prompts, and the logits that a module's forward gives for what follows them.

    The forward always gets each row whole. Padding goes last, where a causal module can't see it, so that each row gets
    what it would get alone whether or not the module knows about positions.

    Args:
        announce: Is told each call's conditions, and the rows that they come from.
        cached: The fast paths that are installed on the module. They are told how each call continues the last.
    """

    def __init__(self, module: Any, prompt: Prompt, announce: Announce, cached: Cached | None) -> None:
        self.module, self.prompt, self.cached, self.announce = module, prompt, cached, announce
        self.mask, self.encoder_decoder = prompt.mask, prompt.key == DECODER_IDS
        self._takes_mask = accepts(module.forward, "attention_mask")
        self._stock_arguments = forward_parameters(module) if why_not_stock(module) is None else {}
        # The rows change only when one finishes, so their images are not copied for each token.
        self._rows = lru_cache(maxsize=1)(prompt.take)

    def logits(self, rows: Tensor, new_ids: Tensor, parents: Tensor | None = None, count: int = 1) -> Tensor:
        """The logits at the last `count` places of each prompt in `rows` followed by its `new_ids`.

        `rows` is on the host, as is `parents`, which gives for each row the row of the last call that it continues.
        """
        chosen = tuple(rows.tolist())
        whole = self._rows(chosen).followed_by(self.module, new_ids).padded("right")
        inputs, real = whole.inputs(), whole.real
        del inputs[SIZES]
        if not self._takes_mask:
            inputs.pop("attention_mask", None)
        # Counted from the end, because a soft prompt adds columns in front.
        columns = (real.sum(1) - real.shape[1])[:, None] + torch.arange(-count, 0)
        # Where the logits can't be deferred, this keeps a stock model from computing them for the whole prompt.
        savings = {"logits_to_keep": -int(columns.min()), "use_cache": False}
        inputs |= {name: value for name, value in savings.items() if name in self._stock_arguments}
        self.announce(whole.conditions, chosen)
        if self.cached is not None:
            self.cached.next_step(None if self.encoder_decoder else real, parents)
        # Each token makes the keys longer, and each row that finishes makes them fewer.
        with without_cudnn():
            logits = read_logits(self.module(**inputs))
        places = torch.arange(1, len(rows) + 1)[:, None] * logits.shape[1] + columns
        return rows_at(logits, places.flatten()).view(*places.shape, -1)


class ForwardOnly(PreTrainedModel, GenerationMixin):
    """Presents `Continuations` as a transformers model, so that upstream's `generate` can continue them."""

    def __init__(self, prompts: Continuations) -> None:
        config = PreTrainedConfig()
        config.num_hidden_layers = 1
        super().__init__(config)
        self.prompts, self.start = prompts, 0
        # Upstream reads a model's device from its parameters.
        self.anchor = nn.Parameter(torch.empty(0, device=prompts.mask.device), requires_grad=False)
        self._last: Tensor | None = None

    def generation_inputs(self, config: GenerationConfig) -> dict[str, Tensor]:
        """What to pass to `generate`. `rows` follows each row through a beam search."""
        prompt, mask = self.prompts.prompt, self.prompts.mask
        rows = torch.arange(len(mask), device=mask.device)
        key, self.start = ("inputs_embeds", 0) if prompt.key == "inputs_embeds" else ("input_ids", mask.shape[1])
        if (config.num_beams or 1) > 1:
            self.config.vocab_size = self.prompts.logits(torch.tensor([0]), rows.new_zeros(1, 0)).shape[-1]
        return {key: prompt.values, "attention_mask": mask, "rows": rows}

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
