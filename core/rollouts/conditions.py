"""What conditions a round's prompts besides their text: images, audio, and any column that the forward names."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...collators.causal_lm import CausalLMCollator
from ...collators.columns import SIZES, RowError
from ...collators.encoder_decoder import EncoderDecoderCollator
from ...collators.media import MEDIA_COLUMNS, as_parts, columns_read, is_processor, with_media
from ...errors import DataError
from ...models.embeds_as_ids import MEDIA_INPUTS
from ..batches import is_same, runs_of_equal, take_rows
from ..model.forward import forward_arguments, is_encoder_decoder
from ..prompting.media import (
    NO_CONDITIONS,
    for_model,
    named_conditions,
    require_media_is_read,
    with_media_fitted,
    with_sizes,
)
from ..prompting.prompt import DECODER_IDS, TOKEN_COMPANIONS, Prompt
from ..sampling.loop import first_of_each
from .rows import Prompts

_TOKENS = {"input_ids", "attention_mask"}


@dataclass
class Conditions:
    """A round's distinct prompts, read once for sampling and for every scoring pass.

    Attributes:
        inputs: The arguments of the forward, with a row for each group.
        places: Each group's row in it.
        has_own_tokens: Whether the tokens depend on the conditions, as an image's placeholders do. If not, TRL's stand.
    """

    inputs: dict[str, Any]
    places: dict[int, int]
    has_own_tokens: bool

    @property
    def has_text(self) -> bool:
        return "input_ids" in self.inputs

    def token_ids(self, groups: Sequence[int]) -> list[list[int]]:
        ids = [
            row[real.bool()].tolist()
            for row, real in zip(self.inputs["input_ids"], self.inputs["attention_mask"], strict=True)
        ]
        return [ids[self.places[group]] for group in groups]

    def beside(self, tokens: Mapping[str, Tensor], groups: Sequence[int], model: nn.Module) -> dict[str, Any]:
        """The model's inputs for left-padded `tokens`, which belong to `groups`.

        Where the source is no text, as for Whisper, the tokens that TRL knows as the prompt are the decoder's opening.
        """
        inputs = take_rows(self.inputs, [self.places[group] for group in groups])
        if not self.has_text:
            return inputs | {DECODER_IDS: Prompt.of(tokens).padded("left").values}
        own, given = Prompt.of(inputs, model).padded("left"), Prompt.of(tokens).padded("left")
        if len(own.tokens) > 1 and not torch.equal(own.real, given.real):
            raise DataError(
                f"An override has changed the prompts' tokens, so {list(own.tokens)[1]!r} no longer fits them. Change "
                "the data set's rows instead."
            )
        return Prompt(own.key, own.tokens | given.tokens, given.real, own.conditions).inputs()


def condition_columns(row: Mapping[str, Any], model: nn.Module, processing_class: Any) -> set[str]:
    """The row's columns that the policy reads besides its prompt."""
    require_media_is_read(row, model, processing_class)
    names = (named_conditions(model) - _TOKENS) | set(columns_read(processing_class))
    found = {name for name in names if row.get(name) is not None}
    turns = row["prompt"] if isinstance(row.get("prompt"), list) else ()
    parts = [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]
    found |= names & {part.get("type") for part in parts}  # A chat may hold its images itself.
    # Token ids stand in for a prompt that is missing, or whose placeholders a processor has filled in already.
    if row.get("input_ids") is not None and (row.get("prompt") is None or found & set(MEDIA_INPUTS)):
        return found | (_TOKENS & row.keys())
    # Any others are left over from a supervised run, and hold the answer. A mask of features is their own.
    has_features = row.get("prompt") is None and row.get("attention_mask") is not None
    return (found - set(TOKEN_COMPANIONS)) | ({"attention_mask"} if has_features else set())


def read_conditions(
    prompts: Prompts,
    model: nn.Module,
    processing_class: Any,
    options: Mapping[str, Any],
    to_device: Callable[[Any], Any],
) -> Conditions | None:
    """None if the prompts are text alone. `options` are those of the chat template."""
    firsts, _ = first_of_each(prompts.groups)
    rows = [prompts.rows[first] for first in firsts]
    columns = [condition_columns(row, model, processing_class) for row in rows]
    if not (names := set().union(*columns)):
        return None
    for first, row, own in zip(firsts, rows, columns, strict=True):
        if "input_ids" in own and row.get("labels") is not None and not is_encoder_decoder(model):
            raise DataError(
                f"The `input_ids` in {prompts.describe(first)} would be its prompt, but they have `labels`, so they "
                "hold the answer too. Give the prompt's tokens alone, without labels."
            )
    collator = for_model(
        (EncoderDecoderCollator if is_encoder_decoder(model) else CausalLMCollator)(processing_class), model
    )
    try:
        batch: Mapping[str, Any] = collator(
            [
                {name: row.get(name) for name in ("prompt", "sampling_rate", *own, *names.intersection(MEDIA_COLUMNS))}
                | dict(options)
                for row, own in zip(rows, columns, strict=True)
            ]
        )
    except RowError as error:
        raise DataError(f"The prompt in {prompts.describe(firsts[error.row or 0])} {error.problem}") from None
    batch = with_sizes(with_media_fitted(batch, model), model)
    # A forward's `**kwargs` get what the processor made, but not what it was made from.
    made = forward_arguments(model, batch).keys() - {"sampling_rate", *MEDIA_COLUMNS, *NO_CONDITIONS}
    kept = {SIZES, *_TOKENS, *named_conditions(model), *made}
    inputs = to_device({name: value for name, value in batch.items() if name in kept})
    places = {prompts.groups[first]: place for place, first in enumerate(firsts)}
    has_own_tokens = "input_ids" not in inputs or not names.isdisjoint((*MEDIA_COLUMNS, *MEDIA_INPUTS, "input_ids"))
    return Conditions(inputs, places, has_own_tokens)


def without_images(rows: Sequence[Mapping[str, Any]], processor: Any) -> tuple[list[dict[str, Any]], list[list[Any]]]:
    """The rows as TRL is to see them, and their images, which it would process again for every completion.

    With a `processor`, each chat holds its images, since that is how TRL gives it to the rewards.
    """
    hidden = [{name: value for name, value in row.items() if name not in ("image", "images")} for row in rows]
    images = [[row["image"]] if row.get("image") is not None else row.get("images") for row in rows]
    for row, given in zip(hidden, rows, strict=True):
        if is_processor(processor) and given.keys() - row.keys() and isinstance(row["prompt"], list):
            row["prompt"] = list(map(as_parts, with_media(processor, row["prompt"], {**given, "audio": None})))
    return hidden, [[] if own is None else list(own) for own in images]


def as_rewritten(prompts: Prompts, given: list[Any], processor: Any) -> Prompts | None:
    """The rows with the prompts that TRL is about to tokenize, or None if no override has changed those."""
    shown, _ = without_images(prompts.rows, processor)
    if is_same(given, [row["prompt"] for row in shown]):
        return None
    rewritten = copy.copy(prompts)
    # A chat holds its images by now.
    sources = [own if isinstance(own["prompt"], list) else row for own, row in zip(shown, prompts.rows, strict=True)]
    rewritten.rows = [row | {"prompt": prompt} for row, prompt in zip(sources, given, strict=True)]
    rewritten.groups = runs_of_equal(list(zip(prompts.groups, rewritten.rows, strict=True)))
    return rewritten
