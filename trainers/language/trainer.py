"""What the trainers of language models have in common."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, unwrap_peft_model

from ...core.batches import count_rows
from ...core.objective.terms import SOLE_TERM, NoLossError
from ...core.positions import context_length
from ...core.randomness import seeded
from ...core.sampling.generation import SAVED_SAMPLES, generate_within_context, generation_config, padded, save_samples
from ...core.scoring.outputs import TokenOutputs, read_logits
from ...core.scoring.scorer import Scorer
from ...core.sequences import rows
from ...core.upstream.engine import inside_forward, shards_parameters, unwrap
from ...errors import DataError, SettingError
from ...losses.base import Batch, named_terms
from ...losses.language import NLL
from ...losses.term import IGNORE_INDEX, Term, Terms
from ...metrics.tally import Sums
from ..arguments import with_defaults
from ..loss import LossTrainer
from .arguments import LanguageArguments

ModelInputs = tuple[nn.Module, dict[str, Any]]


class LanguageTrainer(LossTrainer):
    """A `LossTrainer` whose loss receives `TokenOutputs`, and which can generate."""

    _continues_prompt = True
    """False for an encoder-decoder, whose prompt takes no room from what it generates."""
    _counts: rows.RowCounts | None = None
    _generated: tuple[Batch, list[list[int]]] | None = None

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Score `batch["labels"]`. The result has `log_probs`, `entropy`, `logsumexp`, `map_logits` and `logits`."""
        return self._score(model, batch)

    def generate(self, prompts: Sequence[Any], **generation_kwargs: Any) -> list[str]:
        """The new text for each prompt, in batches of the evaluation batch size.

        Args:
            prompts: Strings, chats, or rows like the data set's.
            **generation_kwargs: As for the model's `generate`. By default, up to 64 tokens are decoded greedily.
        """
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        texts = []
        for start in range(0, len(prompts), self.args.eval_batch_size):
            batch = self._prepare_inputs(
                dict(self._collate_prompts(prompts[start : start + self.args.eval_batch_size]))
            )
            texts += self._decode(self._new_tokens(batch, generation_kwargs))
        return texts

    # ---- What the other trainers override ----

    def _scoring_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        """The module that returns logits, and its inputs. This runs inside the engine."""
        raise NotImplementedError

    def _generation_inputs(self, model: nn.Module, batch: Batch) -> ModelInputs:
        """The module that generates, and the batch's prompts, left-padded. This runs inside the engine."""
        raise NotImplementedError

    def _collate_prompts(self, prompts: list[Any]) -> Batch:
        """What `generate` was given, as a batch."""
        batch: Batch = self.data_collator([rows.prompt_row(prompt) for prompt in prompts])
        return batch

    def _references(self, batch: Batch) -> list[list[int]]:
        """The tokens that each row's generation is compared with."""
        return [[token for token in row if token != IGNORE_INDEX] for row in batch["labels"].tolist()]

    def _describe_prompts(self, batch: Batch) -> list[Any]:
        """Each row's prompt, for the saved samples."""
        prompts = batch.get("prompt")
        return prompts if isinstance(prompts, list) else [None] * count_rows(batch)

    def _output_tokenizer(self) -> Any:
        """The tokenizer of what the model generates, or None."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        return getattr(tokenizer, "tokenizer", tokenizer)

    def _generation_defaults(self) -> dict[str, Any]:
        tokenizer = self._output_tokenizer()
        declared = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        ends = [getattr(tokenizer, "eos_token_id", None), *(declared if isinstance(declared, list) else [declared])]
        ends = list(dict.fromkeys(token for token in ends if token is not None))
        pad = next((token for token in (getattr(tokenizer, "pad_token_id", None), *ends) if token is not None), 0)
        return {"eos_token_id": ends or None, "pad_token_id": pad}

    def _needs_supervision(self) -> bool:
        return True

    # ---- The loss ----

    @property
    def _language(self) -> LanguageArguments:
        return with_defaults(self.args, LanguageArguments)

    @cached_property
    def _scorer(self) -> Scorer:
        if not self._language.fast_path:
            return Scorer("fast_path is off")
        return Scorer("the parameters are sharded over the processes" if shards_parameters(self) else None)

    def _score(self, model: nn.Module, batch: Batch) -> TokenOutputs:
        with self.accelerator.autocast():
            module, inputs = self._scoring_inputs(model, batch)
            return self._scorer(module, inputs, batch["labels"], rescore=lambda other: self._score(other, batch))

    def _all_terms(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Term]:
        return named_terms(self.loss_terms(outputs, batch), SOLE_TERM, batch["labels"].shape)

    def _default_terms(self, outputs: Any, batch: Batch) -> Terms:
        terms = NLL(self.args.label_smoothing_factor)(outputs, batch)
        if outputs.aux_loss is not None:
            model = unwrap_peft_model(unwrap(self.model))
            weight = getattr(model, "router_aux_loss_coef", getattr(model.config, "router_aux_loss_coef", 0.0))
            terms["aux"] = Term(outputs.aux_loss, weight=weight)
        return terms

    def _max_length(self) -> int | None:
        return self._language.max_length or context_length(unwrap(self.model))

    # ---- The data ----

    def _complete_batch(self, batch: Batch) -> Batch:
        if self._counts is not None and "labels" in batch:
            self._counts.add(batch)
        return super()._complete_batch({name: value for name, value in batch.items() if name != "truncated"})

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            self._signature_columns = [*(self._signature_columns or ()), "sample_weight", "token_weights"]

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        self._counts = rows.RowCounts("train_dataset")
        if self._needs_supervision():
            read = truncated = 0
            with seeded(self.args.seed, self.args.device):
                for row in self._single_rows(self.train_dataset):
                    if "labels" not in row or rows.has_supervision(row):
                        return loader
                    read, truncated = read + 1, truncated + ("truncated" in row)
            if read:
                raise rows.no_supervision("train_dataset", truncated)
        return loader

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs and self._counts is not None:
            # A stream can't be read ahead, so only now is it known to have had nothing to learn from.
            is_stream = isinstance(self.train_dataset, torch.utils.data.IterableDataset)
            logs.update(self._counts.close(is_stream and self._needs_supervision()))
            self._counts = None
        super().log(logs, start_time)

    # ---- Evaluation ----

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        training_counts, counts = self._counts, rows.RowCounts(f"The {metric_key_prefix} data set")
        self._counts = counts
        self._samples: list[dict[str, Any]] = []
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._counts, self._generated = training_counts, None
        metrics = dict(output.metrics or {})
        try:
            truncated = counts.close(self._needs_supervision())
        except DataError:
            if description != "Prediction":
                raise
            # Bare prompts can be generated from, but they have no loss.
            undefined = ("_loss", "_perplexity", "_token_accuracy")
            metrics, truncated = {name: value for name, value in metrics.items() if not name.endswith(undefined)}, {}
        if self._samples and self.args.should_save:
            name = f"{metric_key_prefix}-{self.state.global_step}.jsonl"
            save_samples(Path(self.args.output_dir or ".") / "samples" / name, self._samples)
        return output._replace(metrics=metrics | {f"{metric_key_prefix}_{k}": v for k, v in truncated.items()})

    def _loss_if_any(self, model: nn.Module, batch: Batch, evaluation: Any) -> tuple[Tensor | None, Any]:
        if self._language.predict_with_generate:
            self._generated = (batch, self._new_tokens(batch, {}))
            self._keep_samples(*self._generated)
            if "labels" not in batch:
                return None, None
        elif "labels" not in batch:
            raise NoLossError("The rows have nothing to score. To generate from them, set predict_with_generate.")
        return super()._loss_if_any(model, batch, evaluation)

    def _measure(self, outputs: Any, batch: Batch) -> Sums:
        if not isinstance(outputs, TokenOutputs):
            return {}
        tokens = (batch["labels"] != IGNORE_INDEX).sum()
        return {"token_accuracy": (outputs.is_top.sum(), tokens), "nll": (-outputs.log_probs.sum(), tokens)}

    def _summarise(self, means: Mapping[str, Tensor]) -> dict[str, float]:
        return {"perplexity": float(means["nll"].exp()), "token_accuracy": float(means["token_accuracy"])}

    def _predictions(self, outputs: Any, batch: Batch, ignore_keys: list[str]) -> tuple[Any, Any]:
        if self._generated is None:
            return read_logits(outputs), batch["labels"]
        config, _ = generation_config(self._language, self._generation_defaults(), {})
        # One width for all batches. Otherwise they are joined with -100, which no tokenizer decodes.
        width = config.max_new_tokens or config.max_length
        predictions = padded(self._generated[1], width, config.pad_token_id, self.args.device)
        if "labels" not in batch:
            return predictions, None
        references = self._references(batch)
        return predictions, padded(references, max(1, *map(len, references)), IGNORE_INDEX, self.args.device)

    def _metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any] | None:
        if "labels" not in batch:
            return None
        if self._generated is not None:
            return self._decode(self._generated[1]), self._decode(self._references(batch))
        if not isinstance(outputs, TokenOutputs):
            raise SettingError("metrics= needs this trainer's own outputs, or predict_with_generate=True.")
        return outputs.map_logits(lambda logits: logits), batch["labels"]

    # ---- Generation ----

    @torch.no_grad()
    def _new_tokens(self, batch: Batch, overrides: Mapping[str, Any]) -> list[list[int]]:
        config, options = generation_config(self._language, self._generation_defaults(), overrides)
        if config.stop_strings:
            options.setdefault("tokenizer", self._output_tokenizer())

        def work(model: nn.Module) -> tuple[None, list[list[int]]]:
            with self.accelerator.autocast():
                module, inputs = self._generation_inputs(model, batch)
                synced = shards_parameters(self)
                return None, generate_within_context(
                    module, inputs, config, self._continues_prompt, synced=synced, **options
                )

        return inside_forward(self.model, work)[1]

    def _decode(self, tokens: list[list[int]]) -> list[str]:
        if (tokenizer := self._output_tokenizer()) is None:
            raise SettingError("Generated tokens can't be decoded without a tokenizer. Pass one as processing_class.")
        return [tokenizer.decode(row, skip_special_tokens=True) for row in tokens]

    def _keep_samples(self, batch: Batch, generated: list[list[int]]) -> None:
        if self._evaluation is None or len(self._samples) >= SAVED_SAMPLES:
            return
        show: Any = list if self._output_tokenizer() is None else self._decode
        references = show(self._references(batch)) if "labels" in batch else [None] * len(generated)
        for prompt, text, reference in zip(self._describe_prompts(batch), show(generated), references, strict=True):
            self._samples.append({"prompt": prompt, "generated": text, "reference": reference})
