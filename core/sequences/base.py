"""What scoring and generating have in common for every kind of language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import GenerationConfig

from ...collators.columns import SIZES
from ...collators.media import tokenizer_of
from ...collators.pairs import REJECTED
from ...errors import DataError, SettingError
from ...losses.base import Batch
from ...losses.language import NLL
from ...losses.term import IGNORE_INDEX, Term
from ..batches import count_rows
from ..checks.causality import check_causal
from ..checks.vocabulary import check_token_ids, vocabulary_sizes
from ..loading.columns import TOKEN_COLUMNS, with_token_tensors
from ..model.engines import inside_forward
from ..model.forward import call_forward, forward_arguments, forward_parameters, own_module, transformers_models
from ..model.modes import evaluating
from ..model.parts import adds_to_loss
from ..model.stock import has_users_forward
from ..objective.own_loss import mean_as_term, own_count
from ..prompting.media import NO_CONDITIONS, require_media_is_read, with_media_fitted, with_sizes
from ..sampling.generation import generate_within_context, generation_config
from ..sampling.tokens import with_model_defaults
from ..scoring.outputs import TokenOutputs
from ..scoring.pairs import PairOutputs, score_pairs
from ..scoring.scorer import Scorer
from ..upstream.engine import shards_parameters, unwrap

ModelInputs = tuple[nn.Module, dict[str, Any]]
Collator = Callable[[Any], Any]

WEIGHT_COLUMNS = ("sample_weight", "token_weights")


@dataclass
class TokenFormat(ABC):
    """How the batches of one kind of language model become its inputs, prompts and references.

    It holds no state of its own, so a trainer builds one from its present parts whenever it needs one.

    Attributes:
        settings: The trainer's arguments, with our defaults.
    """

    model: nn.Module
    processing_class: Any
    collator: Collator
    settings: Any
    accelerator: Accelerator
    scorer: Scorer

    continues_prompt = True
    """False for an encoder-decoder, whose prompt takes no room from what it generates."""

    # ---- What differs by kind ----

    @abstractmethod
    def default_collator(self) -> Collator: ...

    @abstractmethod
    def scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        """The module that returns logits, and its inputs. This runs inside the engine."""

    @abstractmethod
    def generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        """The module that generates, and the batch's prompts. This runs inside the engine."""

    @abstractmethod
    def collate_prompts(self, prompts: list[Any]) -> Batch:
        """What the trainer's `generate` was given, as a batch."""

    def complete(self, batch: Batch) -> Batch:
        """The batch of any collator, with its token columns as tensors. A column of nothing but None is left out."""
        completed = with_token_tensors(batch, self.model, self.accelerator.device, WEIGHT_COLUMNS)
        for name in (*TOKEN_COLUMNS, *WEIGHT_COLUMNS):
            if isinstance(values := completed.get(name), list | tuple):
                raise DataError(
                    f"The column {name!r} must hold numbers in every row, but the batch has {values!r:.80}."
                )
        require_media_is_read(completed, self.model, self.processing_class)
        if self.settings.run_checks:
            check_token_ids(completed, self.vocabulary_sizes())
        return completed

    def conditions(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        """The columns that the forward gets in training, less those about the answer."""
        batch = with_sizes(with_media_fitted(batch, model), model)
        accepted = {*forward_arguments(model, batch), SIZES, "input_ids", "attention_mask"} - NO_CONDITIONS
        return {name: value for name, value in batch.items() if name in accepted}

    def references(self, batch: Batch) -> list[list[int]]:
        """The tokens that each row's generation is compared with."""
        return [[token for token in row if token != IGNORE_INDEX] for row in batch["labels"].tolist()]

    def describe_prompts(self, batch: Batch) -> list[Any]:
        """Each row's prompt, for the saved samples."""
        prompts = batch.get("prompt")
        return prompts if isinstance(prompts, list) else [None] * count_rows(batch)

    def prompt_texts(self, batch: Batch) -> list[str]:
        """Each row's prompt as it was written, or else decoded. It is empty where the prompt holds no text."""
        decoded = self._decoded_prompts(batch)
        given = batch.get("prompt", decoded)
        return [own if isinstance(own, str) else text or "" for own, text in zip(given, decoded, strict=True)]

    def _decoded_prompts(self, batch: Batch) -> list[Any]:
        return self.describe_prompts(batch)

    def vocabulary_sizes(self) -> dict[str, int]:
        return vocabulary_sizes(unwrap(self.model))

    @property
    def tokenizer(self) -> Any:
        tokenizer = tokenizer_of(self.processing_class or getattr(self.collator, "tokenizer", None))
        return getattr(tokenizer, "tokenizer", tokenizer)

    @property
    def output_tokenizer(self) -> Any:
        """The tokenizer of what the model generates, or None."""
        return self.tokenizer

    def generation_defaults(self) -> dict[str, Any]:
        tokenizer = self.output_tokenizer
        declared = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        ends = [getattr(tokenizer, "eos_token_id", None), *(declared if isinstance(declared, list) else [declared])]
        ends = list(dict.fromkeys(token for token in ends if token is not None))
        pad = next((token for token in (getattr(tokenizer, "pad_token_id", None), *ends) if token is not None), 0)
        return {"eos_token_id": ends or None, "pad_token_id": pad}

    def decode(self, tokens: list[list[int]]) -> list[str]:
        if (tokenizer := self.output_tokenizer) is None:
            raise SettingError("Generated tokens can't be decoded without a tokenizer. Pass one as processing_class.")
        return [tokenizer.decode(row, skip_special_tokens=True) for row in tokens]

    # ---- Scoring ----

    def score(
        self, model: nn.Module, batch: Batch, check: bool = False, own_loss: bool = False
    ) -> TokenOutputs | PairOutputs:
        """The model's predictions of `batch["labels"]`.

        Args:
            check: Whether to make sure first that it can't see them.
            own_loss: Whether to give the labels to a model that may add something to its loss.
        """

        def under(other: nn.Module) -> Any:
            # `TokenOutputs.under` sets these modes too, but `PairOutputs.under` relies on them here.
            with torch.no_grad(), evaluating(other):
                return self.score(other, batch)

        with self.accelerator.autocast():
            module, inputs = self.scoring_inputs(model, batch)
            if check:
                check_causal(module, inputs, batch["labels"])
            if own_loss and "labels" not in inputs and _has_own_loss(module):
                inputs["labels"] = _labels_for(inputs, batch["labels"])
            if REJECTED["labels"] in batch:
                return score_pairs(self.scorer, module, inputs, batch, under)
            return self.scorer(module, inputs, batch["labels"], rescore=under)

    def run_with_labels(self, model: nn.Module, batch: Batch) -> Any:
        """The model's plain outputs, with its own loss."""
        module, inputs = self.scoring_inputs(model, batch)
        count = {name: batch[name] for name in batch.keys() & {"num_items_in_batch"}}
        return call_forward(module, {"labels": _labels_for(inputs, batch["labels"]), **inputs, **count})

    def default_terms(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        """The NLL, a mixture of experts' load-balancing loss, and whatever else the model's own loss holds."""
        if isinstance(outputs, PairOutputs):
            raise SettingError(
                "The rows are pairs, which have no default loss. Pass loss=losses.DPO(reference), or one of your own "
                "that reads outputs.chosen and outputs.rejected. losses.NLL() learns the chosen text alone."
            )
        terms = NLL(self.settings.label_smoothing_factor)(outputs, batch)
        if outputs.aux_loss is not None:
            model = own_module(self.model)
            model = model if hasattr(model, "router_aux_loss_coef") else next(transformers_models(model), model)
            weight = getattr(
                model, "router_aux_loss_coef", getattr(getattr(model, "config", None), "router_aux_loss_coef", 0.0)
            )
            terms["aux"] = Term(outputs.aux_loss, weight=weight)
        if isinstance(own := getattr(outputs, "loss", None), Tensor):
            # Whether the difference is 0 doesn't show in its value: a penalty may start there.
            rest = own.mean() + outputs.log_probs.sum() / own_count("token", batch)
            terms["model"] = mean_as_term(rest - weight * outputs.aux_loss if "aux" in terms else rest, "token", batch)
        return terms

    # ---- Generation ----

    def generate(self, prompts: Sequence[Any], to_device: Collator, overrides: Mapping[str, Any]) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size."""
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        size, texts = self.settings.eval_batch_size, []
        for start in range(0, len(prompts), size):
            batch = to_device(dict(self.collate_prompts(prompts[start : start + size])))
            texts += self.decode(self.new_tokens(batch, overrides))
        return texts

    def generation_config(self, overrides: Mapping[str, Any]) -> tuple[GenerationConfig, dict[str, Any]]:
        return generation_config(self.settings, self.generation_defaults(), overrides)

    @torch.no_grad()
    def new_tokens(self, batch: Batch, overrides: Mapping[str, Any]) -> list[list[int]]:
        config, options = self.generation_config(overrides)

        def work(model: nn.Module) -> tuple[None, list[list[int]]]:
            with self.accelerator.autocast():
                module, inputs = self.generation_inputs(model, batch)
                if with_model_defaults(config, unwrap(module)).stop_strings:
                    options.setdefault("tokenizer", self.output_tokenizer)
                synced = shards_parameters(self.accelerator, self.model)
                tokens = generate_within_context(
                    module, inputs, config, self.continues_prompt, synced=synced, paths=self.scorer.paths, **options
                )
            return None, tokens

        return inside_forward(self.model, work)[1]


def _labels_for(inputs: Mapping[str, Any], labels: Tensor) -> Tensor:
    """The labels, with ignored ones in front for a prompt that they don't cover."""
    tokens = next(inputs[name] for name in ("decoder_input_ids", "inputs_embeds", "input_ids") if name in inputs)
    front = tokens.shape[1] - labels.shape[1]
    return nn.functional.pad(labels, (front, 0), value=IGNORE_INDEX) if front else labels


def _has_own_loss(model: nn.Module) -> bool:
    """A stock model would only repeat our work."""
    return "labels" in forward_parameters(model) and (has_users_forward(own_module(model)) or adds_to_loss(model))


def new_scorer(settings: Any, is_sharded: bool) -> Scorer:
    return Scorer(None if settings.fast_path else "fast_path is off", is_sharded, settings.fused_kernels)
