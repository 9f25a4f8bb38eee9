"""From a batch of tokens to `TokenOutputs`, through the model's own forward."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...collators.media import PER_TOKEN
from ...errors import ModelError
from ...losses.term import IGNORE_INDEX
from ..batches import part_sizes
from ..checks.vocabulary import check_token_ids
from ..deferred.recipe import current_modes
from ..deferred.tensor import recipe_of
from ..devices import on_host, sent
from ..forward import forward_arguments, forward_parameters
from ..prompting.encoders import SharedEncoders
from ..randomness import RandomState
from ..shortcuts.parts import find_parts
from ..shortcuts.paths import FastPaths, is_right_padded
from ..shortcuts.unpadded import Unpadded
from ..upstream.models import compiler_of
from .hidden import HiddenStates
from .outputs import Forward, TokenOutputs, read_logits


class Scorer:
    """Scores labels as the model would on each row alone.

    Args:
        plain_reason: If given, the plain path is always taken: one padded call of the model, with its full logits.
        sharded: Whether the parameters are sharded over the processes.
        fused: Whether to use fused and compiled kernels.
    """

    def __init__(self, plain_reason: str | None = None, sharded: bool = False, fused: bool = False) -> None:
        self.paths = FastPaths(plain_reason, sharded, fused)
        self._usual_extras: dict[bool, set[str]] = {True: set(), False: set()}
        self._inner_layers_are_read: set[tuple[int, bool]] = set()

    def __call__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        labels: Tensor,
        temperature: float = 1.0,
        groups: Sequence[int] | Tensor | None = None,
        rescore: Callable[[nn.Module], TokenOutputs] | None = None,
    ) -> TokenOutputs:
        """
        Args:
            model: Any module that returns logits.
            inputs: `input_ids` or `inputs_embeds`, an `attention_mask` padded on any side, and whatever else the
                model takes. With `decoder_input_ids`, whose last columns predict `labels`, it is an encoder-decoder.
            labels: `(B, L)`, for the last `L` columns of the input. -100 isn't scored.
            temperature: What the logits are divided by.
            groups: A number for each row. Rows with the same one have the same prompt, with all that conditions it.
            rescore: Scores the same batch under another model. By default, that model gets the same `inputs`.
        """
        causal = "decoder_input_ids" not in inputs
        mask = _real_positions(inputs) if causal else torch.ones(inputs["decoder_input_ids"].shape, dtype=torch.bool)
        prompt_width = mask.shape[1] - labels.shape[1]
        # A label is predicted at the real position before its own, or for a decoder at its own.
        columns = torch.arange(mask.shape[1]).expand(mask.shape)
        if causal:
            columns = F.pad(torch.where(mask, columns, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
        columns, host_labels = columns[:, prompt_width:], on_host(labels)
        scored = (host_labels != IGNORE_INDEX) & mask[:, prompt_width:] & (columns >= 0)

        shared = groups.tolist() if isinstance(groups, Tensor) else groups
        shared = shared if shared is not None and len(set(shared)) < len(shared) else None
        forward = self._run(model, inputs, mask, shared, prompt_width, labels.device)
        check_token_ids({"labels": host_labels.masked_fill(~scored, IGNORE_INDEX)}, {"labels": forward.recipe.width})
        places = torch.arange(len(mask))[:, None] * forward.recipe.positions[1] + forward.columns
        return TokenOutputs(
            forward,
            labels,
            sent(scored.flatten().nonzero()[:, 0], forward.recipe.sample.device),
            places.gather(1, columns.clamp(min=0))[scored],
            temperature,
            self._usual_extras[torch.is_grad_enabled()],
            rescore or (lambda other: self(other, inputs, labels, temperature, groups)),
        )

    def _run(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        mask: Tensor,
        groups: Sequence[int] | None,
        prompt_width: int,
        device: torch.device,
    ) -> Forward:
        causal = "decoder_input_ids" not in inputs
        real, columns = mask, torch.arange(mask.shape[1]).expand(mask.shape)
        if not is_right_padded(mask) and "position_ids" not in inputs:
            inputs, real, columns = _moved_left(inputs, mask)
        arguments = forward_arguments(model, inputs)

        shortcuts = Unpadded(self.paths, model, real if causal else None, reads_tokens_only=True)
        shortcuts.groups, shortcuts.prompt_lengths = (
            groups if causal and prompt_width else None,
            mask[:, :prompt_width].sum(1),
        )
        shortcuts.embeds = inputs.get("inputs_embeds")
        if shortcuts.is_stock and "use_cache" in forward_parameters(model):
            arguments.setdefault("use_cache", False)
        module, compiler = compiler_of(model)
        if compiler is not None and self.paths.off is None and not self.paths.sharded and find_parts(module)[0]:
            # Deferred logits can't leave a compiled graph, so the backbone alone is compiled.
            shortcuts.model, shortcuts.compiler = module, compiler
        key = id(model), torch.is_grad_enabled()
        draws, modes = RandomState(device), current_modes(device)

        def run() -> tuple[Any, HiddenStates]:
            states = HiddenStates(every_layer=key in self._inner_layers_are_read)
            shortcuts.observer = states.observe
            shortcuts.calls.clear()
            # Where no backbone can be asked for its layers, as in an encoder-decoder, the model is.
            asks = {"output_hidden_states": True} if states.every_layer and not find_parts(module)[0] else {}
            encoders = SharedEncoders(shortcuts.model)
            encoders.next_pass(inputs, groups or ())
            shares = groups and not (self.paths.off or self.paths.sharded)
            with shortcuts.installed(), encoders.installed() if shares else nullcontext():
                return shortcuts.model(**arguments | (asks and forward_arguments(model, asks))), states

        @cache
        def run_for_every_layer() -> tuple[Any, HiddenStates]:
            # Keeping every layer costs memory, so it starts when a loss first asks, by repeating that pass.
            self._inner_layers_are_read.add(key)
            with draws.replayed(), torch.set_grad_enabled(key[1]), modes():
                return run()

        def hidden(layer: int) -> Any:
            if (found := states.layer(layer, raw)) is not None:
                return found
            again, every_layer = run_for_every_layer()
            return every_layer.layer(layer, again)

        raw, states = run()
        logits = read_logits(raw)
        if len(logits) != len(mask) or logits.shape[1] < real.shape[1]:
            raise ModelError(
                f"The model returned logits of shape {tuple(logits.shape)} for {len(mask)} rows of {real.shape[1]} "
                "positions. It must return logits for every position, with the batch dimension first."
            )
        # Counted from the end, because virtual tokens lengthen an output in front.
        columns = columns + logits.shape[1] - real.shape[1]

        def padded() -> Any:
            shortcuts.note_zeros_were_read()
            with Unpadded(FastPaths("the padding is needed", self.paths.sharded), model).installed():
                return model(**arguments)

        return Forward(recipe_of(logits), columns, raw, hidden, padded if shortcuts.has_zero_padding else None)


def _real_positions(inputs: Mapping[str, Any]) -> Tensor:
    mask: Tensor | None = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        return on_host(mask).bool()
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    return torch.ones(tokens.shape[:2], dtype=torch.bool)


def _moved_left(inputs: Mapping[str, Any], mask: Tensor) -> tuple[dict[str, Any], Tensor, Tensor]:
    """The inputs with all padding last, where a causal model can't see it, their mask, and each position's column."""
    order = (~mask).byte().argsort(dim=1, stable=True)
    rows, kept = torch.arange(len(mask))[:, None], order[:, : max(1, int(mask.sum(1).max()))]
    moved, real = dict(inputs), mask.gather(1, kept)
    for name, value in inputs.items():
        is_per_token = isinstance(value, Tensor) and value.shape == mask.shape and not part_sizes(inputs, name)
        if is_per_token and name in ("input_ids", "attention_mask"):
            # These are moved on the host, where the shortcuts will read them.
            moved[name] = sent(on_host(value)[rows, kept], value.device)
        elif is_per_token or (name in ("inputs_embeds", *PER_TOKEN) and value is not None):
            moved[name] = value[sent(rows, value.device), sent(kept, value.device)]
    if "labels" in moved:
        moved["labels"] = moved["labels"].masked_fill(sent(~real, moved["labels"].device), IGNORE_INDEX)
    return moved, real, order.argsort(1).clamp(max=kept.shape[1] - 1)
