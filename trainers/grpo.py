"""GRPO on any module."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_torch_bf16_gpu_available
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from ..core.batches import count_rows, runs_of_equal, take_rows
from ..core.model.engines import inside_forward
from ..core.model.forward import model_name
from ..core.model.modes import evaluating
from ..core.prompting.media import model_inputs, named_conditions
from ..core.prompting.openings import prompt_for
from ..core.rollouts.advantages import own_advantages, weighted_rewards
from ..core.rollouts.conditions import Conditions, condition_columns, read_conditions
from ..core.rollouts.cycle import MicroBatch
from ..core.rollouts.objective import PolicyObjective, check_cycle
from ..core.rollouts.outputs import SEEN, PolicyOutputs, for_loss
from ..core.rollouts.policy import check_policy, is_for_audio, why_trl_cannot_run, with_model_loaded
from ..core.rollouts.reference import check_independent
from ..core.rollouts.reference_state import ReferenceFile, prepare_reference
from ..core.rollouts.rows import ROW_NUMBER, Prompts, completion_ids, left_padded_prompts
from ..core.rollouts.scores import Rollouts, TokenScores
from ..core.sampling.tokens import Completions, generate_tokens, with_model_defaults
from ..core.settings import ArgsWithDefaults, OwnState, SafetySettings, fused_kernels_setting, setting
from ..core.signatures import by_name, extends, overrides
from ..core.upstream.engine import unwrap
from ..errors import DataError, SettingError
from ..losses.base import Batch, LossFunction
from ..losses.term import Terms
from ..models.prompt_slots import by_slot
from .hooked_grpo import HookedGRPOTrainer, RolloutState

# A `training_args.bin` of format version 1 names this module as the home of `CustomGRPOConfig`.
sys.modules[f"{__name__}.config"] = sys.modules[__name__]

_STOCK_ONLY_SETTINGS = ("use_vllm", "use_transformers_continuous_batching", "cast_lm_head_to_fp32")


@dataclass
class CustomGRPOConfig(SafetySettings, GRPOConfig):
    """`GRPOConfig` with the settings of `CustomGRPOTrainer`. It defaults to bf16 only on an accelerator that has it."""

    generate_returns_prompt: bool | None = setting(
        None, "Whether the policy's own generate returns the prompt too. By default: if every row starts with it."
    )
    fast_path: bool = setting(True, "Run each group's prompt once, and score only the completions' tokens.")
    fused_kernels: bool = fused_kernels_setting()
    loss_learning_rate: float | None = setting(
        None, "The rate for a loss's parameters. By default, the model's.", kw_only=True
    )

    def __post_init__(self) -> None:
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None and (on_cpu or not _has_bf16()):
            self.bf16 = False
        if on_cpu:
            self.dataloader_pin_memory = False
        super().__post_init__()


def _has_bf16() -> bool:
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(is_torch_bf16_gpu_available())


@dataclass
class GRPOState(RolloutState):
    """
    Attributes:
        sampled: What our own `generate_completions` last drew, with its log-probabilities.
        synced: Whether the policy is sharded while it samples, so that the processes must keep in step.
    """

    objective: PolicyObjective = field(init=False)
    sampled: Completions = field(default_factory=lambda: Completions([]))
    reference_file: ReferenceFile = field(default_factory=ReferenceFile)
    collator: Any = None
    synced: bool = False
    reference_is_checked: bool = False


class CustomGRPOTrainer(HookedGRPOTrainer):
    """A `GRPOTrainer` for any module whose `forward(input_ids, attention_mask)` returns logits.

    Sampling and every scoring pass see the same function: the policy's own forward, each row as it would be alone, at
    one temperature and without dropout. Rewards, advantages, loss types and logging are TRL's.

    Args:
        ref_model: The reference for the KL term. By default, a frozen copy of the policy as it is passed.
        loss: A function from `(outputs, batch)` to terms, in place of TRL's loss. Or override `loss_terms`.
        compute_metrics: A function from an evaluation's `prompts`, `completions` and `rewards`, as attributes of one
            object, to a dict of figures.

    The other arguments are `GRPOTrainer`'s. A data set may also be a list.
    """

    _prompt_argument = "input_ids"
    _settings = ArgsWithDefaults(CustomGRPOConfig)
    _ours = OwnState(GRPOState)
    ref_model: Any

    @extends(GRPOTrainer.__init__)
    def __init__(
        self,
        *args: Any,
        ref_model: nn.Module | None = None,
        loss: LossFunction | None = None,
        compute_metrics: Callable[[Any], dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        given = by_name(GRPOTrainer.__init__, *args, **kwargs)
        if isinstance(given["model"], str) and is_for_audio(given):
            given = with_model_loaded(given)
        model = given["model"]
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
        for name in _STOCK_ONLY_SETTINGS:
            if getattr(config, name, False):
                self._refuse_unless_stock(name, model, given.get("peft_config"))

        self._take_loss(loss)
        if self._has_own_terms():
            check_cycle(config)

        super().__init__(**given)
        self.compute_metrics, self._ours.objective = compute_metrics, PolicyObjective(self.accelerator, self._settings)
        if (ends := (config.generation_kwargs or {}).get("eos_token_id")) is not None:
            # Otherwise TRL would take the completions that these end for truncated ones.
            self.eos_token_ids = [ends] if isinstance(ends, int) else list(ends)
        if hasattr(self, "generation_config"):
            module = self._language_model(unwrap(self.model))
            self.generation_config.stop_strings = with_model_defaults(self.generation_config, module).stop_strings
        if self.beta:
            self.ref_model, follow_policy = prepare_reference(ref_model, self.model, self.accelerator)
            if config.sync_ref_model:
                self.add_callback(follow_policy)

    def generate_completions(self, model: nn.Module, batch: Mapping[str, Any]) -> list[list[int]]:
        """The new token ids for each row of `batch`. Override it to sample your own way.

        It runs without gradients or dropout. For an unbiased gradient, sample from the policy's forward at
        `self.temperature`. What follows a row's first EOS is dropped.

        Args:
            model: The policy.
            batch: One row for each completion: left-padded `input_ids` or `inputs_embeds`, `attention_mask`, and the
                data set's columns as lists. What else the forward reads, such as `pixel_values`, is as it takes it.
        """
        module = self._language_model(model)
        inputs = model_inputs(batch, module)
        self._ours.sampled = generate_tokens(
            module,
            inputs,
            self.generation_config,
            groups=runs_of_equal([take_rows(inputs, [row]) for row in range(count_rows(inputs))])
            if self._settings.fast_path
            else None,
            returns_prompt=self._settings.generate_returns_prompt,
            synced=self._ours.synced,
            paths=self._scorer.paths,
            **({"tokenizer": self._text_tokenizer} if self.generation_config.stop_strings else {}),
        )
        return [list(ids) for ids in self._ours.sampled.ids]

    def compute_advantages(self, rewards: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """The advantages, shaped like `rewards` or `(groups, samples, tokens)`. By default they are TRL's.

        Args:
            rewards: `(groups, samples)`: the weighted rewards of whole groups, from all processes. An unscored
                completion's is NaN.
            batch: One row for each of those completions: `completion_ids`, `completion_mask`, TRL's `advantages`, and
                the data set's columns as lists.
        """
        advantages: Tensor = batch["advantages"].view_as(rewards)
        return advantages

    def loss_terms(self, outputs: Any, batch: Batch) -> Terms:
        """The unreduced loss, as in `LossTrainer`. By default it is TRL's.

        `outputs` has `log_probs`, `old_log_probs`, `ref_log_probs`, `entropy` and `policy_loss`, each shaped like
        `batch["completion_mask"]`. `batch` also has `advantages` and the data set's columns.
        """
        terms: Terms = outputs.loss if (loss := self._given_loss()) is None else loss(outputs, batch)
        return terms

    # ---- Advantages and a loss of the user's own ----

    def _own_advantages(self, scored: MicroBatch, rewards: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor] | None:
        if not overrides(self, "compute_advantages"):
            return None
        size = self.num_generations if self.model.training else self.num_generations_eval
        grouped = weighted_rewards(rewards, self.reward_weights).view(-1, size)
        return own_advantages(self.compute_advantages, grouped, scored, prompts.columns(), self.accelerator)

    def _own_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor | None:
        if not self._has_own_terms():
            return None

        def completed(scored: MicroBatch) -> dict[str, Any]:
            return for_loss(scored, self._ours.round.rows_of(scored)[0] if self._ours.round else [])

        def score(module: nn.Module, batch: MicroBatch, logs: bool) -> PolicyOutputs:
            for_trl = {name: batch[name] for name in inputs if name in batch} | {"completion_mask": batch[SEEN]}
            return self._policy_outputs(module, for_trl, logs)

        def work(module: nn.Module) -> tuple[Tensor, None]:
            scores = partial(score, module, logs=True), partial(score, module, logs=False)
            modules = module, self._companions.loss.module
            return self._ours.objective(
                self.loss_terms, scores, modules, completed(inputs), self.state, self._ours.evaluation
            ), None

        if self._ours.objective.step is None and self.is_in_train and self._ours.evaluation is None:
            self._ours.objective.begin_step(list(map(completed, self._micro_batches_in_step())), self.state.global_step)
        # The loss may call the policy again. A sharded one is gathered for each call, and so needs no engine around it.
        loss: Tensor = (work(model) if self._is_sharded else inside_forward(model, work))[0]
        return loss

    def _non_finite_cause(self) -> str:
        return step.non_finite_cause() if (step := self._ours.objective.step) else ""

    def _end_step(self, skipped: bool) -> None:
        self._ours.objective.end_step(skipped)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._has_own_terms():
            logs.update(self._ours.objective.log.drain())
        super().log(logs, start_time)

    # ---- The policy and its prompts ----

    def _language_model(self, model: nn.Module) -> nn.Module:
        """The part of the policy that continues a prompt."""
        return model

    @property
    def _extra_columns(self) -> tuple[str, ...]:  # type: ignore[override]
        """What `remove_unused_columns` must leave, because it is part of a prompt."""
        slots = by_slot(getattr(unwrap(self.model), "prompt_encoder", None)) or ()
        return "prompt_embeds", "audio", "sampling_rate", ROW_NUMBER, *named_conditions(self.model), *slots

    def _read_conditions(self, prompts: Prompts) -> Conditions | None:
        model, feature = unwrap(self.model), self._feature_for_token_ids
        if self._prompt_argument != "input_ids":
            return None
        if feature is None:
            options = {"chat_template_kwargs": self.chat_template_kwargs or None}
            conditions = read_conditions(prompts, model, self.processing_class, options, self._to_device)
            for row in prompts.rows if conditions and conditions.has_own_tokens else ():
                row["prompt"] = row.get("prompt") or ""  # TRL and the reward functions expect one.
            return conditions
        columns = {name for row in prompts.rows for name in condition_columns(row, model, self.processing_class)}
        if lost := sorted(columns - {"image", "images"}):
            raise SettingError(f"{feature} works on token ids and images, so it would lose {lost[0]!r}. Leave it out.")
        return None

    @property
    def _conditions(self) -> Conditions | None:
        return self._ours.round.conditions if self._ours.round else None

    def _prompt_ids(self, prompts: Prompts) -> list[list[int]] | None:
        if (conditions := self._conditions) is None or not conditions.has_own_tokens:
            return None
        if conditions.has_text:
            return conditions.token_ids(prompts.groups)
        # Whisper's opening depends on the language that the weights detect now, so it is kept with the completions.
        prompt = self._with_policy(lambda model: prompt_for(model, conditions.inputs, self.generation_config))
        openings: list[list[int]] = prompt.take([conditions.places[group] for group in prompts.groups]).values.tolist()
        return openings

    def _check_prompts(self, prompts: Prompts) -> None:
        for place, row in enumerate(prompts.rows):
            if self.environment_factories is None and row.get("prompt") is None:
                raise DataError(
                    f"There is no `prompt` in {prompts.describe(place)}, whose columns are {sorted(row)}. Give every "
                    "row text or a chat. For `prompt_embeds`, use EmbedsGRPOTrainer."
                )

    def _require_stock(self, feature: str) -> None:
        # For this setting TRL has changed the head itself, after the constructor found the model to be stock.
        if not self.args.cast_lm_head_to_fp32:
            self._refuse_unless_stock(feature, unwrap(self.model))

    def _refuse_unless_stock(self, feature: str, model: Any, peft_config: Any = None) -> None:
        is_overridden = overrides(self, "generate_completions")
        if reason := "generate_completions is overridden" if is_overridden else why_trl_cannot_run(model, peft_config):
            raise SettingError(
                f"{feature} can't be used with this policy, because {reason}. That path runs the stock architecture "
                "on token ids, which is another function. Leave it out, or use a stock model."
            )

    # ---- Sampling ----

    def _with_policy(self, work: Callable[[nn.Module], Any]) -> Any:
        """Run `work` on the policy as it is for sampling."""

        def run(model: nn.Module) -> tuple[None, Any]:
            with self.accelerator.autocast():
                return None, work(model)

        with torch.no_grad(), evaluating(self.model), self._gathered_for_generation() as self._ours.synced:
            return (inside_forward(self.model_wrapped, run) if self._ours.synced else run(unwrap(self.model)))[1]

    def _sample_rollouts(self, prompt_ids: list[list[int]], prompts: Prompts | None) -> Completions:
        def work(model: nn.Module) -> Any:
            batch = (prompts.columns() if prompts else {}) | self._prompt_inputs(model, prompt_ids, prompts)
            return self.generate_completions(model, batch)

        self._ours.sampled = Completions([])
        returned = self._with_policy(work)
        ids = completion_ids(returned, len(prompt_ids), self.generation_config, prompts)
        # An override may have changed the tokens that it got from this class, or drawn its own.
        return self._ours.sampled if self._ours.sampled.ids == ids else Completions(ids)

    def _prompt_inputs(self, model: nn.Module, ids: list[list[int]], prompts: Prompts | None) -> dict[str, Tensor]:
        tokens = left_padded_prompts(model, ids, prompts, self._text_tokenizer.pad_token_id, self.args.device)
        return self._conditioned(model, tokens, prompts.groups if prompts else [])

    def _conditioned(self, model: nn.Module, tokens: dict[str, Tensor], groups: list[int]) -> dict[str, Any]:
        if self._conditions is None:
            return tokens
        if len(groups) != len(tokens["input_ids"]):
            raise DataError(
                "These token ids aren't the trainer's current batch, so what conditions their prompts is unknown. In "
                "an override, keep every column of the batch with its rows, and score the batch whole and in its order."
            )
        return self._conditions.beside(tokens, groups, unwrap(model))

    # ---- Scoring ----

    def _score_rollouts(self, model: nn.Module, sequences: Rollouts, entropy: bool, aux_loss: bool) -> TokenScores:
        if model is self.ref_model and not self._ours.reference_is_checked and not self._is_sharded:
            self._ours.reference_is_checked = True
            with torch.enable_grad():
                first_row = self._score_rollouts(unwrap(model), next(sequences.chunks(1)), False, False)
                check_independent(first_row.log_probs, unwrap(self.model))

        def work(module: nn.Module) -> tuple[tuple[Any, ...], None]:
            with self.accelerator.autocast():
                inputs, groups = self._scoring_inputs(module, sequences)
                if aux_loss:
                    inputs["output_router_logits"] = True
                outputs = self._scorer(self._language_model(module), inputs, sequences.labels, self.temperature, groups)
                # The entropy is read first, so that one pass over the logits gives the log-probabilities too.
                entropies = outputs.entropy if entropy else None
                return (outputs.log_probs, entropies, outputs.aux_loss if aux_loss else None), None

        with self._scorer.paths.one_pass("scoring", runs_users_code=False):
            log_probs, entropies, router_loss = inside_forward(model, work)[0]
        return TokenScores(
            log_probs, entropies, log_probs.new_zeros(()) if aux_loss and router_loss is None else router_loss
        )

    def _scoring_inputs(self, model: nn.Module, sequences: Rollouts) -> tuple[dict[str, Any], Tensor | None]:
        """The model's inputs for prompts and completions together, and which rows have the same prompt."""
        module = unwrap(model)
        given = self._conditioned(module, sequences.prompts, sequences.groups)
        prompt = prompt_for(module, given, with_model_defaults(self.generation_config, module))
        groups = sequences.equal_prompts()
        if self._conditions is not None:
            groups = groups + len(groups) * torch.tensor(sequences.groups)
        return prompt.scoring_inputs(module, sequences.completion_ids, sequences.completion_mask), groups

    # ---- Checkpoints ----

    def _save_run_files(self, folder: Path) -> None:
        super()._save_run_files(folder)
        self._ours.reference_file.save(self.ref_model, folder, self.args, self._is_sharded)

    def _begin_run(self, resumed_from: Path | None) -> None:
        self._ours.objective = PolicyObjective(self.accelerator, self._settings)
        if resumed_from is not None:
            self._ours.reference_file.load(self.ref_model, resumed_from, self.args, self._is_sharded)
