"""What `EmbedsTrainer` and `EmbedsGRPOTrainer` share: the prompted model, its prompts and its files."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..collators.embeds import EmbedsCollator, RowError
from ..core.checkpoints.staging import final_path, is_staged
from ..core.positions import context_length
from ..core.randomness import seeded
from ..core.upstream.engine import is_engine_hook, shards_parameters, unwrap
from ..errors import DataError, ModelError, SettingError
from ..models import prompted_files
from ..models.prompt_encoding import input_size, needs_vectors, runs_once
from ..models.prompted_lm import PromptedLM, left_padded
from .arguments import SafetySettings, with_defaults
from .safety.mixin import SafeTrainer

_ROWS_CHECKED_BEFORE_TRAINING = 1000
_ROWS_AT_ONCE = 16


def as_prompted(model: nn.Module, prompt_encoder: nn.Module | None) -> PromptedLM:
    """`model` and `prompt_encoder` as one module."""
    if not isinstance(model, PromptedLM):
        return PromptedLM(model, prompt_encoder)
    if prompt_encoder is not None and prompt_encoder is not model.prompt_encoder:
        raise SettingError(
            "The model is already a PromptedLM, so prompt_encoder= would replace its encoder. Leave prompt_encoder= "
            "out, or pass `model.lm` as the model."
        )
    return model


def prompted_init(model_init: Callable[..., nn.Module], prompt_encoder: nn.Module | None) -> Callable[..., PromptedLM]:
    """A `model_init` whose models each start from a copy of `prompt_encoder`."""
    takes_trial = bool(inspect.signature(model_init).parameters)
    return lambda trial: as_prompted(model_init(trial) if takes_trial else model_init(), copy.deepcopy(prompt_encoder))


def language_model(model: nn.Module) -> nn.Module:
    """The module to score and sample with: the inner LM, which the fast paths know, unless the wrapper was altered."""
    hooks = (*model._forward_pre_hooks.values(), *model._forward_hooks.values())
    # Mixed precision wraps the instance's forward around the class's.
    forward = inspect.unwrap(model.forward)
    is_stock = isinstance(model, PromptedLM) and getattr(forward, "__func__", forward) is PromptedLM.forward
    if is_stock and all(map(is_engine_hook, hooks)):
        lm: nn.Module = model.get_submodule("lm")
        return lm
    return model


class PromptedTrainer(SafeTrainer):
    """Base of the trainers whose model is a `PromptedLM`. List it before the other base."""

    def embed_prompt(self, model: PromptedLM, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The prompts of a batch as `(inputs_embeds, attention_mask)`, shaped `(B, T, hidden)` and `(B, T)`.

        Override it to build them your own way, with padding on any side. Use the parameters of `model`:
        `model.prompt_encoder` and `model.lm`. `batch` is `EmbedsCollator`'s, with the data set's other columns.
        """
        return model.embed_prompt(batch)

    def _embedded_prompt(self, model: Any, batch: Mapping[str, Any], room: Tensor | int) -> tuple[Tensor, Tensor]:
        """`embed_prompt`, checked and left-padded. Each row must leave `room` tokens of the context."""
        model = unwrap(model)
        if self.is_deepspeed_enabled and shards_parameters(self) and self._embeds_by_default():
            _require_one_call(model.prompt_encoder, batch["prompt_embeds_mask"])
        result = self.embed_prompt(model, batch)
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
        return left_padded(embeds.to(next(table.parameters()).dtype), mask.to(embeds.device))

    def _embeds_collator(self) -> EmbedsCollator:
        """A collator that knows the width of vectors that this model takes."""
        model: Any = unwrap(self.model)
        width = None
        if self._embeds_by_default():
            hidden = getattr(model.lm.get_input_embeddings(), "embedding_dim", None)
            width = hidden if model.prompt_encoder is None else input_size(model.prompt_encoder)
        return EmbedsCollator(self.processing_class, width)

    def _embeds_by_default(self) -> bool:
        own = getattr(self.embed_prompt, "__func__", None) is PromptedTrainer.embed_prompt
        return own and type(unwrap(self.model)).embed_prompt is PromptedLM.embed_prompt  # type: ignore[attr-defined]

    def _collate_prompts(self, rows: list[Any]) -> Mapping[str, Any]:
        """Rows of the data set as the batch that `embed_prompt` gets."""
        batch: Mapping[str, Any] = self.data_collator(rows)
        return batch

    def _room_after_prompt(self, batch: Mapping[str, Any]) -> Tensor | int:
        """How many tokens follow each prompt in training."""
        return 1

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._naming_rows(self.train_dataset, "train_dataset"):
            if with_defaults(self.args, SafetySettings).run_checks:
                self._check_first_rows()
            return super().train(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with self._naming_rows(getattr(dataloader, "dataset", None), "the evaluation data"):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _check_first_rows(self) -> None:
        with seeded(self.args.seed, self.args.device):
            chunks = _chunks(self.train_dataset, _ROWS_CHECKED_BEFORE_TRAINING)
            widths = [self._collate_prompts(rows).get("prompt_embeds", torch.ones(1, 1)).shape[1] for _, rows in chunks]
        encoder: Any = unwrap(self.model).prompt_encoder
        is_whole = 0 < len(widths) < _ROWS_CHECKED_BEFORE_TRAINING // _ROWS_AT_ONCE
        if (
            is_whole
            and not any(widths)
            and encoder is not None
            and needs_vectors(encoder)
            and self._embeds_by_default()
        ):
            raise DataError(
                "No row of train_dataset has `prompt_embeds`, so the prompt encoder would never run. Give the vectors "
                "that name. For an encoder that needs none, such as a soft prompt, set its `needs_vectors = False`."
            )

    @contextmanager
    def _naming_rows(self, dataset: Any, name: str) -> Iterator[None]:
        """A shuffled batch doesn't know its rows' numbers, so after a fault, look for it in the data set."""
        try:
            yield
        except RowError as error:
            with seeded(self.args.seed, self.args.device), torch.no_grad():
                found = self._first_bad_row(dataset, embed=False)
                if found is None and not shards_parameters(self):
                    found = self._first_bad_row(dataset, embed=True)
            if found is None:
                raise DataError(f"In {name}: {error}") from None
            raise DataError(f"Row {found.row} of {name} {found.problem}") from None

    def _first_bad_row(self, dataset: Any, embed: bool) -> RowError | None:
        for numbers, rows in _chunks(dataset):
            try:
                batch = self._collate_prompts(rows)
                if embed:
                    batch = self._prepare_inputs(dict(batch))
                    self._embedded_prompt(unwrap(self.model), batch, self._room_after_prompt(batch))
            except RowError as error:
                return RowError(error.problem, numbers[error.row or 0])
        return None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        # DeepSpeed passes an empty dict when it can't gather the weights, and saves them in its own format.
        if self.args.should_save and state_dict != {}:
            folder = Path(output_dir or str(self.args.output_dir))
            run_folder = final_path(folder).parent if is_staged(folder) else None
            state_dict = prompted_files.save_all_but_trained(unwrap(self.model), folder, state_dict, run_folder)
        super()._save(output_dir, state_dict)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            prompted_files.load_trained(unwrap(model or self.model), Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            prompted_files.load_trained(unwrap(self.model), Path(str(self.state.best_model_checkpoint)))


def _chunks(dataset: Any, limit: int | None = None) -> Iterator[tuple[list[int], list[Any]]]:
    """Numbered rows in order, each chunk led by row 0 to compare widths with. A stream is left unread."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return
    count = len(dataset) if limit is None else min(len(dataset), limit)
    for start in range(0, count, _ROWS_AT_ONCE):
        numbers = sorted({0, *range(start, min(start + _ROWS_AT_ONCE, count))})
        yield numbers, [dataset[number] for number in numbers]


def _require_one_call(encoder: nn.Module | None, mask: Tensor) -> None:
    if (
        encoder is not None
        and not runs_once(encoder)
        and not (mask.all() and (mask.numel() or not needs_vectors(encoder)))
    ):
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
