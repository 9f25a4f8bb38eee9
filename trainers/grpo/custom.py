"""GRPO on any module."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from ...core.modes import evaluating
from ...core.rollouts.policy import (
    check_policy,
    checkpointing_enabler,
    expected_attributes,
    model_name,
    transformers_models,
)
from ...core.rollouts.rows import Prompts, check_tokens, dataset_for_trl, runs_of_equal_rows
from ...core.rollouts.scores import Scores, Sequences
from ...core.sampling.forward import prompt_key
from ...core.sampling.own_generate import through_first_eos, token_lists
from ...core.sampling.tokens import Completions, generate_tokens, is_encoder_decoder, with_model_defaults
from ...core.scoring.scorer import Scorer
from ...core.scoring.stock import why_not_stock
from ...core.upstream.engine import inside_forward, shards_parameters, unwrap
from ...core.upstream.stand_ins import lent
from ...errors import DataError, ModelError, SettingError
from ..arguments import with_defaults
from ..signatures import extends
from .config import CustomGRPOConfig
from .referenced import ReferencedTrainer

_STOCK_ONLY_SETTINGS = ("use_vllm", "use_transformers_continuous_batching", "cast_lm_head_to_fp32")


class CustomGRPOTrainer(ReferencedTrainer):
    """A `GRPOTrainer` for any module whose `forward(input_ids, attention_mask)` returns logits.

    Sampling and every scoring pass see the same function: the policy's own forward, each row as it would be alone, at
    one temperature and without dropout. Rewards, advantages, loss types and logging are TRL's.

    Args:
        ref_model: The reference for the KL term. By default, a frozen copy of the policy as it is passed.

    The other arguments are `GRPOTrainer`'s. A data set may also be a list.
    """

    _prompt_argument = "input_ids"
    _sampled: Completions
    _synced = False

    @extends(GRPOTrainer.__init__)
    def __init__(self, *args: Any, ref_model: nn.Module | None = None, **kwargs: Any) -> None:
        given = self._by_name(*args, **kwargs)
        model, dataset = given["model"], given.get("train_dataset")
        if not isinstance(model, str):
            check_policy(model, self._prompt_argument, given.get("processing_class") is not None)
        if ref_model is not None:
            check_policy(ref_model, self._prompt_argument)
        if given.get("args") is None:
            name = model if isinstance(model, str) else model_name(model) or type(model).__name__
            given["args"] = CustomGRPOConfig(f"{name.rstrip('/').split('/')[-1]}-GRPO")
        config = given["args"]
        if ref_model is not None and not config.beta:
            raise SettingError("ref_model= was passed, but beta is 0, so it would not be used. Set beta.")
        # TRL would sample at this temperature and score at the other.
        config.temperature = (config.generation_kwargs or {}).get("temperature", config.temperature)

        self._not_stock = self._why_not_stock(model, given.get("peft_config"))
        for name in _STOCK_ONLY_SETTINGS:
            if getattr(config, name, False):
                self._require_stock(name)

        with ExitStack() as stack:
            if config.beta:
                stack.enter_context(lent(config, beta=0.0, sync_ref_model=False))
            if not isinstance(model, str):
                stack.enter_context(lent(model, **expected_attributes(model)))
                # TRL replaces the forward with one that bypasses the model's own.
                base = model.get_base_model() if hasattr(model, "get_base_model") else model
                stack.enter_context(lent(base, forward=base.forward))
            super().__init__(**given | {"train_dataset": dataset_for_trl(dataset)})
        if isinstance(model, str):
            del next(transformers_models(self.model)).forward
        if dataset is not None:
            self.train_dataset = dataset
        if (ends := (config.generation_kwargs or {}).get("eos_token_id")) is not None:
            # Or TRL would take the completions that these end for truncated ones.
            self.eos_token_ids = [ends] if isinstance(ends, int) else list(ends)
        self.beta = config.beta
        if self.beta:
            self._set_reference(ref_model)

    def generate_completions(self, model: nn.Module, batch: Mapping[str, Any]) -> list[list[int]]:
        """The new token ids for each row of `batch`. Override it to sample your own way.

        It runs without gradients or dropout. For an unbiased gradient, sample from the policy's forward at
        `self.temperature`. What follows a row's first EOS is dropped.

        Args:
            model: The policy.
            batch: One row for each completion: left-padded `input_ids` or `inputs_embeds`, `attention_mask`, and the
                data set's columns as lists.
        """
        inputs = {name: batch[name] for name in (prompt_key(batch), "attention_mask")}
        self._sampled = generate_tokens(
            self._language_model(model),
            inputs,
            self.generation_config,
            groups=runs_of_equal_rows(*inputs.values()) if self._settings.fast_path else None,
            returns_prompt=self._settings.generate_returns_prompt,
            synced=self._synced,
            **({"tokenizer": self._text_tokenizer} if self.generation_config.stop_strings else {}),
        )
        return [list(ids) for ids in self._sampled.ids]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as `GRPOTrainer.train` does."""
        with ExitStack() as self._until_loop_starts:
            self._until_loop_starts.enter_context(lent(self.model, **checkpointing_enabler(self.model)))
            return super().train(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._until_loop_starts.close()
        return super()._inner_training_loop(*args, **kwargs)

    @staticmethod
    def _by_name(*args: Any, **kwargs: Any) -> dict[str, Any]:
        """`GRPOTrainer`'s arguments, all as keywords."""
        arguments = dict(inspect.signature(GRPOTrainer.__init__).bind(None, *args, **kwargs).arguments)
        del arguments["self"]
        return arguments

    @property
    def _settings(self) -> CustomGRPOConfig:
        return with_defaults(self.args, CustomGRPOConfig)

    def _why_not_stock(self, model: Any, peft_config: Any) -> str | None:
        adapters = [peft_config, *getattr(model, "peft_config", {}).values()]
        if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
            return "it has virtual tokens"
        if getattr(self.generate_completions, "__func__", None) is not CustomGRPOTrainer.generate_completions:
            return "generate_completions is overridden"
        if isinstance(model, str):
            return None
        return "it is an encoder-decoder" if is_encoder_decoder(model) else why_not_stock(model)

    def _require_stock(self, feature: str) -> None:
        if self._not_stock is not None:
            raise SettingError(
                f"{feature} can't be used with this policy, because {self._not_stock}. That path runs the stock "
                "architecture on token ids, which is another function. Leave it out, or use a stock model."
            )

    def _check_prompts(self, prompts: Prompts) -> None:
        for place, row in enumerate(prompts.rows):
            if self.environment_factories is None and row.get("prompt") is None:
                raise DataError(
                    f"There is no `prompt` in {prompts.describe(place)}, whose columns are {sorted(row)}. Give every "
                    "row text or a chat. For `prompt_embeds`, use EmbedsGRPOTrainer."
                )

    def _language_model(self, model: nn.Module) -> nn.Module:
        """The part of the policy that continues a prompt."""
        return model

    # Sampling

    def _sample(self, prompt_ids: list[list[int]], prompts: Prompts | None) -> Completions:
        def work(model: nn.Module) -> tuple[None, Any]:
            columns = prompts.columns() if prompts else {}
            with self.accelerator.autocast():
                batch = columns | self._prompt_inputs(model, prompt_ids, prompts)
                return None, self.generate_completions(model, batch)

        self._sampled = Completions([])
        with torch.no_grad(), evaluating(self.model), self._gathered_for_generation() as self._synced:
            _, returned = inside_forward(self.model_wrapped, work) if self._synced else work(unwrap(self.model))

        config: GenerationConfig = self.generation_config
        ids = [through_first_eos(row, config) for row in token_lists(returned, len(prompt_ids), "generate_completions")]
        if [] in ids:
            row = prompts.describe(ids.index([])) if prompts else "a row"
            raise ModelError(
                f"The completion for {row} is empty. Return at least an EOS. If the policy's generate returns only new "
                "tokens, set generate_returns_prompt=False."
            )
        # An override may have changed the tokens that it got from this class, or drawn its own.
        return self._sampled if self._sampled.ids == ids else Completions(ids)

    def _prompt_inputs(
        self, model: nn.Module, prompt_ids: list[list[int]], prompts: Prompts | None
    ) -> dict[str, Tensor]:
        if prompts is not None:
            check_tokens(model, prompt_ids, prompts)
        rows = [torch.tensor(ids, dtype=torch.long) for ids in prompt_ids]
        pad = self._text_tokenizer.pad_token_id
        ids = pad_sequence(rows, batch_first=True, padding_value=pad, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        return {"input_ids": ids.to(self.args.device), "attention_mask": mask.to(self.args.device)}

    # Scoring

    @cached_property
    def _scorer(self) -> Scorer:
        if not self._settings.fast_path:
            return Scorer(plain_reason="fast_path is off")
        return Scorer(plain_reason="the parameters are sharded" if shards_parameters(self) else None)

    def _score(self, model: nn.Module, sequences: Sequences, entropy: bool, aux_loss: bool) -> Scores:
        self._check_reference(model, sequences)

        def work(module: nn.Module) -> tuple[tuple[Any, ...], None]:
            with self.accelerator.autocast():
                inputs, groups = self._scoring_inputs(module, sequences)
                if aux_loss:
                    inputs["output_router_logits"] = True
                outputs = self._scorer(self._language_model(module), inputs, sequences.labels, self.temperature, groups)
                # Read first, so that one pass over the logits gives the log-probabilities too.
                entropies = outputs.entropy if entropy else None
                return (outputs.log_probs, entropies, outputs.aux_loss if aux_loss else None), None

        log_probs, entropies, router_loss = inside_forward(model, work)[0]
        if aux_loss and router_loss is None:
            router_loss = log_probs.new_zeros(())
        return Scores(log_probs, entropies, router_loss)

    def _scoring_inputs(self, model: nn.Module, sequences: Sequences) -> tuple[dict[str, Any], Tensor | None]:
        """The model's inputs for prompts and completions together, and which rows have the same prompt."""
        ids, mask = sequences.prompt_ids, sequences.prompt_mask
        if is_encoder_decoder(unwrap(model)):
            start = torch.full_like(ids[:, :1], self._decoder_start(unwrap(model)))
            shifted = torch.cat([start, sequences.completion_ids[:, :-1]], dim=1)
            return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted}, None
        inputs = {
            "input_ids": torch.cat([ids, sequences.completion_ids], dim=1),
            "attention_mask": torch.cat([mask, sequences.completion_mask], dim=1),
        }
        return inputs, ids.masked_fill(mask == 0, -1).unique(dim=0, return_inverse=True)[1]

    def _decoder_start(self, model: nn.Module) -> int:
        return int(with_model_defaults(self.generation_config, model).decoder_start_token_id)
