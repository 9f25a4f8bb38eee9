"""Which of a batch's columns condition a prompt, and which part of them belongs to each row."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...collators.causal_lm import CausalLMCollator
from ...collators.columns import SIZES
from ...collators.encoder_decoder import EncoderDecoderCollator
from ...collators.media import MEDIA_COLUMNS, columns_read
from ...collators.pairs import REJECTED
from ...errors import DataError, ModelError
from ...losses.base import Batch
from ..batches import part_sizes
from ..devices import on_host
from ..model.forward import adapter_arguments, forward_arguments, forward_parameters, own_module, transformers_models

Collator = TypeVar("Collator", bound=CausalLMCollator | EncoderDecoderCollator)

_COLUMNS_OF = {
    "image": ("pixel_values", "image_grid_thw", "image_sizes", "pixel_attention_mask"),
    "video": ("pixel_values_videos", "video_grid_thw"),
    "audio": ("input_features", "input_features_mask", "feature_attention_mask"),
}
# These say what to learn or how to call the model, or hold the text that the tokens were made from.
NO_CONDITIONS = frozenset(
    {
        *("labels", "label", "shift_labels", "sample_weight", "token_weights", "completion_mask", "assistant_masks"),
        *("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids", "num_items_in_batch", "truncated"),
        *("conversations", "targets", "target_ids", "label_ids"),
        *("prompt", "completion", "text", "messages", "source", "target", "chosen", "rejected", *REJECTED.values()),
        *("tools", "chat_template_kwargs", "use_cache", "return_dict", "logits_to_keep"),
    }
)


def named_conditions(model: nn.Module) -> set[str]:
    """The inputs that `forward` names, with those of the transformers models that its `**kwargs` may reach."""
    own = forward_parameters(model)
    passes_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
    signatures = [own, *(map(forward_parameters, transformers_models(model)) if passes_on else ())]
    names = {name for each in signatures for name, p in each.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return (names | adapter_arguments(model)) - NO_CONDITIONS


def own_conditions(model: nn.Module) -> set[str]:
    """Those of `named_conditions` that the user added, and that therefore don't describe token ids or images."""
    module = own_module(model)
    parents = [each for each in type(module).__mro__ if each.__module__.startswith("transformers.")][:1]
    classes: list[Any] = [*parents, *(type(each) for each in transformers_models(module) if each is not module)]
    stock = {name for each in classes for name in inspect.signature(each.forward).parameters}
    return named_conditions(model) - stock - {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}


def model_inputs(batch: Batch, model: nn.Module) -> dict[str, Any]:
    """The prompts in a batch that also holds a data set's columns, as lists."""
    names = {"input_ids", "inputs_embeds", "attention_mask", "decoder_input_ids"}
    names |= forward_arguments(model, batch).keys() - NO_CONDITIONS
    ready = {name for name in names & batch.keys() if isinstance(batch[name], Tensor)}
    return {name: value for name, value in batch.items() if name in {*ready, SIZES} or part_sizes(batch, name)}


def placeholder_ids(model: nn.Module) -> dict[str, int]:
    """For each kind of input, the token whose embedding the model replaces with that input's features."""
    configs = [each.config for each in transformers_models(model)]
    ids = [(kind, getattr(config, f"{kind}_token_id", None)) for config in configs for kind in _COLUMNS_OF]
    return {kind: token for kind, token in ids if isinstance(token, int)}


def for_model(collator: Collator, model: nn.Module) -> Collator:
    """Tell a collator of ours whether `model` takes a batch's images end to end, which ready rows can't show."""
    if placeholder_ids(model):
        collator._joins_media = True
    elif not isinstance(own_module(model), PreTrainedModel):
        collator._joins_media = False
    return collator


def require_media_is_read(columns: Mapping[str, Any], model: nn.Module, processing_class: Any) -> None:
    """Raise `DataError` if the model takes images or audio, and nothing will turn the rows' own into its input."""
    names = {name for name in MEDIA_COLUMNS if columns.get(name) is not None} - set(columns_read(processing_class))
    accepted = named_conditions(model) if names else set()
    for name in names - accepted:
        inputs = accepted.intersection(_COLUMNS_OF[name.removesuffix("s")])
        if inputs and not inputs & columns.keys():
            raise DataError(
                f"The rows have {name!r}, but processing_class is no processor for it, so the model would never "
                "get it. Pass the model's AutoProcessor as processing_class, or remove the column."
            )


def with_media_fitted(batch: Batch, model: nn.Module) -> Batch:
    """The batch with features as the model's encoder takes them. It raises if they can't reach that encoder."""
    if not (present := {kind: names[0] for kind, names in _COLUMNS_OF.items() if names[0] in batch}):
        return batch
    accepted = forward_arguments(model, batch).keys()
    for kind, token in placeholder_ids(model).items():
        is_lost = kind in present and accepted.isdisjoint((present[kind], *MEDIA_COLUMNS))
        if is_lost and "input_ids" in batch and (on_host(batch["input_ids"]) == token).any():
            raise ModelError(
                f"The prompts have {kind} placeholders, but {type(own_module(model)).__name__}.forward doesn't take "
                f"{present[kind]!r}, so they would stay empty. Add that argument, and pass it on."
            )
    # Whisper leaves it to its caller to match its precision. Ready features may be for the user's own layers.
    hearing = next((each for each in transformers_models(model) if each.main_input_name == "input_features"), None)
    if hearing is None or "audio" not in present or not ("audio" in batch or hearing is own_module(model)):
        return batch
    return {**batch, "input_features": batch["input_features"].to(hearing.dtype)}


def with_sizes(batch: Batch, model: nn.Module) -> Batch:
    """A batch from any collator, with `SIZES` where its placeholders show that a column isn't one entry a row."""
    if SIZES in batch or not isinstance(ids := batch.get("input_ids"), Tensor):
        return batch
    present = {name: kind for kind, names in _COLUMNS_OF.items() for name in names if name in batch}
    tokens = placeholder_ids(model) if present else {}
    sizes: dict[str, list[int]] = {}
    for name, kind in present.items():
        if kind in tokens and isinstance(batch[name], Tensor):
            shares = _shares(batch[name], on_host(ids) == tokens[kind])
            sizes |= {name: shares} if set(shares) != {1} else {}
    rows = [{name: each[row] for name, each in sizes.items()} for row in range(len(ids))]
    return {**batch, SIZES: rows} if sizes else batch


def _shares(column: Tensor, is_placeholder: Tensor) -> list[int]:
    """Each row has one entry for each run of placeholders, or else entries in proportion to its placeholders."""
    counts, runs = is_placeholder.sum(1), (is_placeholder & ~F.pad(is_placeholder, (1, -1))).sum(1)
    if runs.sum() == len(column):
        return runs.tolist()
    is_stacked = column.ndim == 5 and len(column) == len(counts)
    if is_stacked or not counts.any() or (counts * len(column) % counts.sum()).any():
        return [1] * len(counts)
    return (counts * len(column) // counts.sum()).tolist()
