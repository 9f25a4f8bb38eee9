"""Prompts that hold vectors: the model that takes them, and their embedding, for supervised training and GRPO."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from ...collators.columns import SIZES, RowError
from ...collators.embeds import EmbedsCollator
from ...collators.media import MEDIA_COLUMNS
from ...collators.slots import BARE, ORDER
from ...errors import DataError, ModelError, SettingError
from ...models import prompted_files
from ...models.boundary.hooks import hooks_of
from ...models.boundary.randomness import seeded
from ...models.embeds_as_ids import MEDIA_INPUTS, keep_token_meaning
from ...models.prompt_encoding import input_size, needs_vectors, runs_once
from ...models.prompt_media import media_arguments, media_taken_by
from ...models.prompt_slots import Encoders, by_slot, filled_rows, slots_to_fill
from ...models.prompted_lm import PromptedLM, left_padded
from ..checkpoints.run_folder import final_path
from ..checks.rows import numbered_chunks
from ..model.positions import context_length
from ..model.stock import is_foreign_hook
from ..prompting.media import own_conditions
from ..upstream.engine import shards_parameters, unwrap

logger = logging.getLogger(__name__)

_ROWS_CHECKED_BEFORE_TRAINING = 1000


def as_prompted(model: nn.Module, prompt_encoder: Encoders | None) -> PromptedLM:
    """`model` and `prompt_encoder` as one module."""
    if not isinstance(model, PromptedLM):
        return PromptedLM(model, prompt_encoder)
    given, own = by_slot(prompt_encoder), by_slot(model.prompt_encoder) or {}
    is_own = prompt_encoder is model.prompt_encoder if given is None else given.items() <= own.items()
    if prompt_encoder is not None and not is_own:
        raise SettingError(
            "The model is already a PromptedLM, so prompt_encoder= would replace its encoder. Leave prompt_encoder= "
            "out, or pass `model.lm` as the model."
        )
    return model


def prompted_init(model_init: Callable[..., nn.Module], prompt_encoder: Encoders | None) -> Callable[..., PromptedLM]:
    """A `model_init` whose models each start from a copy of `prompt_encoder`."""
    takes_trial = bool(inspect.signature(model_init).parameters)
    return lambda trial: as_prompted(model_init(trial) if takes_trial else model_init(), copy.deepcopy(prompt_encoder))


def language_model(model: nn.Module) -> nn.Module:
    """The module to score and sample with: the inner LM, unless the user has changed the wrapper's forward."""
    # Mixed precision wraps the instance's forward around the class's.
    forward = inspect.unwrap(model.forward)
    is_stock = isinstance(model, PromptedLM) and getattr(forward, "__func__", forward) is PromptedLM.forward
    if is_stock and not any(map(is_foreign_hook, hooks_of(model))):
        lm: nn.Module = model.get_submodule("lm")
        return lm
    return model


@dataclass
class PromptEmbedder:
    """Calls a trainer's `embed_prompt`, and checks what comes back.

    Attributes:
        model: The `PromptedLM` that is being trained, in any engine.
        method: The `embed_prompt(model, batch)` to call.
        is_overridden: Whether the user wrote `method`.
    """

    model: nn.Module
    method: Callable[[Any, Mapping[str, Any]], Any]
    is_overridden: bool
    accelerator: Accelerator

    def __call__(self, model: Any, batch: Mapping[str, Any], room: Tensor | int = 1) -> dict[str, Any]:
        """The left-padded prompts as the language model's inputs. Each row must leave `room` tokens of the context."""
        model, accelerator = unwrap(model), self.accelerator
        is_zero3 = accelerator.distributed_type == DistributedType.DEEPSPEED and shards_parameters(accelerator, model)
        if is_zero3 and self._is_default:
            _require_one_call(model.prompt_encoder, batch)
        keep_token_meaning(model.lm)
        result = self.method(model, batch)
        embeds, mask = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if not (isinstance(embeds, Tensor) and isinstance(mask, Tensor) and mask.shape == embeds.shape[:-1]):
            parts = result if isinstance(result, tuple) else (result,)
            found = ", ".join(str(tuple(p.shape)) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
            raise ModelError(
                f"embed_prompt returned {found}. It must return (inputs_embeds, attention_mask), shaped "
                "(batch, tokens, hidden) and (batch, tokens)."
            )
        table = model.lm.get_input_embeddings()
        if embeds.dim() != 3 or embeds.shape[-1] != getattr(table, "embedding_dim", embeds.shape[-1]):
            raise ModelError(
                f"embed_prompt returned embeddings of shape {tuple(embeds.shape)}, but the language model takes "
                f"(batch, tokens, {getattr(table, 'embedding_dim', 'hidden')}). Project them to that width."
            )
        _check_lengths(mask.bool().sum(dim=1), room, context_length(model.lm))
        embeds, mask = left_padded(embeds.to(next(table.parameters()).dtype), mask.to(embeds.device))
        media = media_arguments(model.lm, batch, embeds, self._is_default)
        if self._is_default and not media:
            _warn_of_unread_media(batch)
        named = {
            name: batch[name] for name in own_conditions(model.lm) & batch.keys() if f"{name}_position" not in batch
        }
        # No column of a row can have an entry for each place of the embedded prompt, however long it is.
        rows = [dict.fromkeys(named, 1) | row for row in (media and batch.get(SIZES)) or [{}] * len(embeds)]
        sizes = {SIZES: rows} if any(rows) else {}
        return {"inputs_embeds": embeds, "attention_mask": mask, **named, **media, **sizes}

    def collator(self, tokenizer: Any, max_length: int | None = None) -> EmbedsCollator:
        """A collator that knows the width of the vectors that this model takes."""
        model: Any = unwrap(self.model)
        width: Any = None
        if self._is_default:
            hidden = getattr(model.lm.get_input_embeddings(), "embedding_dim", None)
            width = hidden if model.prompt_encoder is None else input_size(model.prompt_encoder)
            if (slots := by_slot(model.prompt_encoder)) is not None:
                width = {name: input_size(encoder) for name, encoder in slots.items()}
        collator = EmbedsCollator(tokenizer, width, max_length=max_length)
        collator._takes_media = bool(media_taken_by(model.lm))
        return collator

    def check_batch(self, batch: Mapping[str, Any], room: Tensor | int = 1) -> None:
        """Raise the `RowError` that embedding `batch` would. One process alone can't run a sharded model."""
        if not shards_parameters(self.accelerator, self.model):
            self(self.model, batch, room)

    def begin_training(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        """Find faulty rows and a data set without any vectors, unless `dataset` is None."""
        self._record_override()
        encoder: Any = unwrap(self.model).prompt_encoder
        batches, filled = 0, set()
        with seeded(0, self.accelerator.device):
            for _, rows in numbered_chunks(dataset, limit=_ROWS_CHECKED_BEFORE_TRAINING):
                batch = collate(rows)
                if self._is_default and BARE in batch:
                    batches += 1
                    filled |= {name for name in slots_to_fill(encoder, batch) if any(filled_rows(batch, name))}
        if not batches or len(dataset) > _ROWS_CHECKED_BEFORE_TRAINING or encoder is None:
            return
        if not filled and all(map(needs_vectors, (by_slot(encoder) or {BARE: encoder}).values())):
            raise DataError(
                "No row of train_dataset has `prompt_embeds` or an <embeds:name> in its prompt, so the prompt encoder "
                "would never run. Give the vectors that name, or mark their place. For an encoder that needs none, "
                "such as a soft prompt, set its `needs_vectors = False`."
            )

    def save(self, folder: Path, state_dict: dict[str, Tensor] | None) -> dict[str, Tensor]:
        """Write all but the trained weights, and return those. A run's checkpoints share one frozen model."""
        run_folder = None if final_path(folder) == folder else final_path(folder).parent
        return prompted_files.save_all_but_trained(unwrap(self.model), folder, state_dict, run_folder)

    def _record_override(self) -> None:
        """Note in the model what builds its prompts from now on, since that can't be saved with it."""
        model: Any = unwrap(self.model)
        if model.embed_prompt_overrides and not self.is_overridden:
            logger.warning(
                f"The model was trained with prompts built by {', '.join(sorted(model.embed_prompt_overrides))}, but "
                "this trainer doesn't override embed_prompt, so it will build other prompts."
            )
        name = getattr(self.method, "__qualname__", "embed_prompt")
        model.embed_prompt_overrides = {name} if self.is_overridden else set()

    @property
    def _is_default(self) -> bool:
        return not (self.is_overridden or prompted_files.overrides_in_class(unwrap(self.model)))


def _warn_of_unread_media(batch: Mapping[str, Any]) -> None:
    """This is no error, because such a column may be there for the loss or the rewards."""
    for name in {*MEDIA_COLUMNS, *MEDIA_INPUTS} & batch.keys():
        if f"{name}_position" not in batch and any(filled_rows(batch, name)):
            _warn_once(name)


@cache
def _warn_once(name: str) -> None:
    logger.warning(
        f"The rows have {name!r}, which the model never gets. Write <embeds:{name}> in the prompt to send it through "
        "the prompt encoder, or use a multimodal language model with its processor as processing_class."
    )


def _require_one_call(encoders: nn.Module | None, batch: Mapping[str, Any]) -> None:
    if encoders is not None and by_slot(encoders) is None and ORDER in batch:
        raise SettingError(
            "Under ZeRO-3 every process must call the prompt encoder equally often, but it runs once for each slot in "
            "a batch. Name them all: prompt_encoder=dict.fromkeys(names, encoder)."
        )
    for name, encoder in slots_to_fill(encoders, batch).items():
        if encoder is None or runs_once(encoder):
            continue
        mask = batch[f"{name}_mask"] if f"{name}_position" in batch else None
        if mask is None or not (mask.all() and (mask.numel() or not needs_vectors(encoder))):
            raise SettingError(
                f"Under ZeRO-3 every process must call {type(encoder).__name__} equally often, but rows with unequal "
                "numbers of vectors may take several calls. Override embed_prompt to call it once, or use ZeRO-2."
            )


def _check_lengths(lengths: Tensor, room: Tensor | int, context: int | None) -> None:
    totals = lengths + room
    faulty = (lengths == 0) if context is None else (lengths == 0) | (totals > context)
    if not faulty.any():
        return
    row = int(faulty.nonzero()[0])
    if not lengths[row]:
        raise RowError("has an empty prompt. Give it `prompt_embeds`, a `prompt` or both.", row)
    raise RowError(
        f"has a prompt of {int(lengths[row])} embeddings, and {int(totals[row] - lengths[row])} tokens must follow, "
        f"but the model's context is {context}. Shorten either, or pool the vectors with a Resampler.",
        row,
    )
