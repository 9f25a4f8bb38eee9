"""`GRPOTrainer`, with its private methods turned into named hooks.

Rewards, advantages, losses and logging stay TRL's. Sampling and scoring go to two hooks that know nothing of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import denumpify_detensorize
from trl.models.utils import unwrap_model_for_generation
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from ..collators.text import without_second_bos
from ..core.checks.launch import refuse_fsdp1
from ..core.loading.frames import as_rows
from ..core.model.forward import own_module, transformers_models
from ..core.model.modes import evaluating, without_dropout
from ..core.model.stand_ins import (
    NO_IMAGE_TOKEN,
    as_transformers_model,
    as_trl_policy,
    checkpointing_where_supported,
    without_checkpointing_switches,
)
from ..core.rollouts.conditions import Conditions, as_rewritten, without_images
from ..core.rollouts.cycle import MicroBatch, Round, load_cycle, optimizer_steps, save_cycle, with_groups_together
from ..core.rollouts.evaluation import RolloutEvaluation
from ..core.rollouts.gap import GapMonitor
from ..core.rollouts.outputs import PolicyOutputs
from ..core.rollouts.reference import FrozenPolicy
from ..core.rollouts.rows import NumberedRows, PromptOrder, Prompts, check_rewards, check_sizes, dataset_for_trl
from ..core.rollouts.scores import Rollouts, TokenScores
from ..core.rollouts.stops import STOPPED, with_stops_marked
from ..core.sampling.tokens import Completions
from ..core.settings import OwnState
from ..core.signatures import by_name
from ..core.upstream.attributes import FrameOfReader, temporarily
from ..core.upstream.engine import unwrap
from ..losses.term import Term
from ..models.boundary.interception import Interception, forward_restored
from .hooked import HookedTrainer, RunState

_FEATURES_FOR_TOKEN_IDS = "tools environment_factories rollout_func use_vllm use_transformers_continuous_batching"


@dataclass
class RolloutState(RunState):
    """
    Attributes:
        round: The round of generation that the rows being scored come from.
        micro_batch: What the loss is computed on. None during generation, where TRL scores all the rows in order.
    """

    round: Round | None = None
    training_round: Round | None = None
    micro_batch: MicroBatch | None = None
    first_step_in_window: int = 0
    order: PromptOrder | None = None
    newest_order: PromptOrder | None = None
    evaluation: RolloutEvaluation | None = None
    gap: GapMonitor = field(default_factory=GapMonitor)
    until_backward_ends: ExitStack = field(default_factory=ExitStack)


class HookedGRPOTrainer(HookedTrainer, GRPOTrainer):
    """The parent of the GRPO trainers. It builds no reference, which TRL would reload by name."""

    args: Any
    train_dataset: Any
    num_generations: int
    num_generations_eval: int
    _buffered_inputs: Any
    _logs: Any
    _step: int
    _ours = OwnState(RolloutState)
    _lower_is_better = ("kl", "logprob_gap", "clipped_ratio")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = by_name(GRPOTrainer.__init__, *args, **kwargs)
        model, config, dataset = given["model"], given["args"], as_rows(given.get("train_dataset"))
        with ExitStack() as stack:
            if config.beta:
                stack.enter_context(temporarily(config, beta=0.0, sync_ref_model=False))
            if not isinstance(model, str):
                stack.enter_context(as_trl_policy(model))
            super().__init__(**given | {"train_dataset": dataset_for_trl(dataset)})
        refuse_fsdp1(self.accelerator)
        if getattr(getattr(self, "generation_config", None), "suppress_tokens", None) == [NO_IMAGE_TOKEN]:
            self.generation_config.suppress_tokens = None
        if isinstance(model, str):
            del next(transformers_models(self.model)).forward
        self.beta, self.train_dataset = config.beta, self.train_dataset if dataset is None else dataset

    # ---- The hooks ----

    def _sample_rollouts(self, prompt_ids: list[list[int]], prompts: Prompts | None) -> Completions:
        """A completion for each prompt. After a tool call only some rows go on, and `prompts` is None."""
        raise NotImplementedError

    def _score_rollouts(self, model: nn.Module, sequences: Rollouts, entropy: bool, aux_loss: bool) -> TokenScores:
        """What `model`, which an engine may have wrapped, makes of the completions."""
        raise NotImplementedError

    def _require_stock(self, feature: str) -> None:
        """Raise unless TRL's own path, which bypasses the policy's forward, computes the same function."""
        raise NotImplementedError

    def _prompt_ids(self, prompts: Prompts) -> list[list[int]] | None:
        """The prompts' tokens, or None to let TRL tokenize them."""
        return None

    def _check_prompts(self, prompts: Prompts) -> None:
        """Check or complete the rows of a round of generation before TRL reads them."""

    def _read_conditions(self, prompts: Prompts) -> Conditions | None:
        """What the policy reads besides the prompts' text."""
        return None

    def _own_advantages(self, scored: MicroBatch, rewards: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor] | None:
        """This process's advantages and those to log for all processes, or None to keep TRL's."""
        return None

    def _own_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor | None:
        """A micro-batch's loss, or None to use TRL's."""
        return None

    # ---- TRL's private state, under names of ours ----

    def _micro_batches_in_step(self) -> list[MicroBatch]:
        steps = range(
            self._ours.first_step_in_window, self._ours.first_step_in_window + self.current_gradient_accumulation_steps
        )
        return [self._buffered_inputs[step % self.args.steps_per_generation] for step in steps]

    def _policy_outputs(self, model: nn.Module, inputs: MicroBatch, logs: bool = True) -> PolicyOutputs:
        """Run TRL's loss, and keep what it computed for each token."""
        self._ours.micro_batch, watched = inputs, FrameOfReader(inputs)
        quiet = {"_metrics": defaultdict(lambda: defaultdict(list)), "use_adaptive_entropy": False}
        with temporarily(self, **{} if logs else quiet):
            loss = super()._compute_loss(model, watched)  # type: ignore[no-untyped-call]
        values = vars(watched).pop("frame").f_locals
        if self._ours.evaluation is not None:
            term = self._ours.evaluation.as_term(loss, self.loss_type, inputs)
        else:
            term = Term(loss * (self.current_gradient_accumulation_steps if self.model.training else 1))
        log_probs = values["per_token_logps"]
        per_token = values["old_per_token_logps"], values["entropies"], values["per_token_loss"].expand_as(log_probs)
        return PolicyOutputs(log_probs, *per_token, inputs.get("ref_per_token_logps"), term)

    @property
    def _text_tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def _feature_for_token_ids(self) -> str | None:
        """A feature in use with which TRL generates by itself. It then reads the images too, and nothing else."""
        return next((name for name in _FEATURES_FOR_TOKEN_IDS.split() if getattr(self, name)), None)

    @contextmanager
    def _gathered_for_generation(self) -> Iterator[bool]:
        """Gather ZeRO-3's parameters if the settings ask for it. Yields whether the model is sharded still."""
        gather = self.is_deepspeed_enabled and self.args.ds3_gather_for_generation and self.deepspeed is not None
        if gather and self._is_sharded:
            with unwrap_model_for_generation(self.model_wrapped, self.accelerator):
                yield False
        else:
            yield self._is_sharded

    # ---- Data ----

    def _rows_to_load(self, dataset: Any, batch_size: int, training: bool) -> Any:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return dataset
        check_sizes(len(dataset), self.args, self.num_generations if training else self.num_generations_eval, training)
        return NumberedRows(self._remove_unused_columns(dataset) if isinstance(dataset, Dataset) else dataset)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        self._ours.newest_order = PromptOrder(sampler) if self.shuffle_dataset else None
        return sampler

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._ours.order is not None:
            self._ours.order.go_to(kwargs["epoch"])
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _new_round(self, rows: Sequence[Any]) -> Round:
        size, name = (self.num_generations, "train_dataset")
        if not self.model.training:
            size, name = self.num_generations_eval, "the evaluation data"
        prompts = Prompts(rows, size, self.accelerator.process_index, name)
        conditions = self._read_conditions(prompts)
        self._check_prompts(prompts)
        return Round(prompts, self._step - self._step % self._cycle_length, conditions)

    @property
    def _cycle_length(self) -> int:
        return int(self.args.steps_per_generation * self.num_iterations)

    # ---- Generation ----

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._ours.first_step_in_window = self._step
        return super().get_batch_samples(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, Mapping):
            return self._prepare_input(generation_batch)  # It is a micro-batch already, or a collated prompt.
        # An override may generate without `_generate_and_score_completions`, which would begin a new round.
        self._ours.round = self._ours.micro_batch = None
        if not self.model.training:
            if (evaluation := self._ours.evaluation) is not None:
                evaluation.begin_batch(len(generation_batch))
            self._ours.micro_batch = scored = super()._prepare_inputs(generation_batch)
            if evaluation is not None:
                evaluation.mask_repeats(scored, self.accelerator.gather)
            return self._ours.micro_batch
        earlier = self._buffered_inputs
        super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is not earlier:
            self._ours.training_round = self._ours.round
            # These losses are means over a micro-batch, so they depend on which rows share one.
            by_micro_batch = self._entropy_bonus_enabled or self.aux_loss_enabled or self.top_entropy_quantile < 1
            if not (by_micro_batch or self.loss_type == "bnpo"):
                start = self._step - self._step % self._cycle_length - self._ours.first_step_in_window
                self._buffered_inputs = with_groups_together(self._buffered_inputs, optimizer_steps(start, self.args))
        # After a resume, the rows come from the loader, which repeats them for every step of a cycle.
        self._ours.round = self._ours.training_round = self._ours.training_round or self._new_round(generation_batch)
        self._ours.micro_batch = self._buffered_inputs[self._step % self.args.steps_per_generation]
        return self._ours.micro_batch

    def _generate_and_score_completions(self, inputs: Sequence[Any]) -> MicroBatch:
        self._ours.round, self._ours.micro_batch = (current := self._new_round(inputs)), None
        if self._ours.evaluation is not None and not self._ours.evaluation.has_begun:
            self._ours.evaluation.begin_batch(len(inputs))
        calculate = self._calculate_rewards

        def noting_rewards(_: Any, *args: Any, **kwargs: Any) -> Tensor:
            # This goes around any override of the method, so the rewards are those that TRL goes on with.
            current.rewards = calculate(current.prompts.rows, *args, **kwargs)
            return current.rewards

        ends = [*self.eos_token_ids, STOPPED] if self._stop_strings else self.eos_token_ids
        stand_ins = temporarily(self, _calculate_rewards=noting_rewards, eos_token_ids=ends)
        with without_checkpointing_switches(self.model), stand_ins:
            output = current.marked(super()._generate_and_score_completions(self._rows_for_trl(current)))
        if self._ours.evaluation is not None:
            self._ours.evaluation.mask_repeats(output, self.accelerator.gather)
        if current.rewards is not None and (own := self._own_advantages(output, current.rewards, current.prompts)):
            output["advantages"], logged = own[0], self._logs["advantages"]
            kept = list(logged)[: -len(own[1])]
            logged.clear()
            logged.extend([*kept, *own[1].tolist()])
        return output

    @property
    def _stop_strings(self) -> Any:
        return getattr(getattr(self, "generation_config", None), "stop_strings", None)

    def _rows_for_trl(self, current: Round) -> list[dict[str, Any]]:
        if self._feature_for_token_ids:
            return current.prompts.rows
        rows, images = without_images(current.prompts.rows, current.conditions and self.processing_class)
        if self._is_vlm and self.log_completions and self.log_multimodal and any(images := gather_object(images)):
            self._logs["images"].extend(images)
        return rows

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if (
            (current := self._ours.round)
            and current.conditions
            and (rewritten := as_rewritten(current.prompts, prompts, self.processing_class))
        ):
            current.conditions, current.prompts.groups = self._read_conditions(rewritten), rewritten.groups
        ids = self._ours.round and self._prompt_ids(self._ours.round.prompts)
        if ids is not None:
            return ids, None, {}
        ids, images, fields = super()._tokenize_prompts(prompts)
        if images is None and not fields and all(isinstance(prompt, str) for prompt in prompts):
            ids = [without_second_bos(self._tokenizer, *each) for each in zip(prompts, ids, strict=True)]
        return ids, images, fields

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, multimodal_fields: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if images is not None or self.use_vllm or self.use_transformers_continuous_batching:
            self._require_stock("images" if images is not None else "vLLM or continuous batching")
            generate: Any = super()._generate_single_turn
            with evaluating(self.model):
                return generate(prompt_ids, images, multimodal_fields, *args, **kwargs)
        current = self._ours.round if self._ours.round and self._ours.round.first_turn is None else None
        completions = self._sample_rollouts(prompt_ids, current.prompts if current else None)
        if current:
            current.first_turn = completions
        if self._stop_strings:
            return with_stops_marked(prompt_ids, completions.ids, self._tokenizer, self._stop_strings), None, None
        return completions.ids, None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        rewards: Tensor = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        if self._ours.round is not None:
            check_rewards(rewards, self.reward_func_names, self._ours.round.prompts, completions)
        if self._ours.evaluation is not None:
            lengths = self.accelerator.gather(torch.tensor(list(map(len, completion_ids_list)), device=rewards.device))
            self._ours.evaluation.unscore_repeats(rewards, self.reward_func_names, None if self.tools else lengths)
            if self.compute_metrics is not None:
                self._ours.evaluation.keep_completions(prompts, completions, inputs, rewards)
        return rewards

    # ---- Scoring ----

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        with self._ours.until_backward_ends, self._with_trls_head():
            return super().training_step(model, inputs, num_items_in_batch)

    @contextmanager
    def _with_trls_head(self) -> Iterator[None]:
        """In this block, a subclass may call a model with `fused_lm_head=True`, as TRL's own code does."""

        def forward(base: Any, own: Any, args: Any, kwargs: Any) -> Any:
            if not kwargs.get("fused_lm_head"):
                return own(*args, **{name: each for name, each in kwargs.items() if name != "fused_lm_head"})
            self._require_stock("fused_lm_head=True")
            with forward_restored(base), self.accelerator.autocast():
                add_fused_lm_head(base, self.temperature, self.args.cast_lm_head_to_fp32, ("log_probs", "entropy"))
                return base.forward(*args, **kwargs)

        models = [] if type(self).__module__.startswith("trainersmith.") else [self.model, self.ref_model]
        with ExitStack() as stack:
            for base in (own_module(each) for each in models if each is not None):
                if isinstance(base, PreTrainedModel):
                    stack.enter_context(Interception(base, forward))
            yield

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        self._ours.micro_batch = inputs  # An override of `_compute_loss` may not call the one below.
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: MicroBatch) -> Any:
        self._ours.micro_batch = inputs
        if (advantages := inputs["advantages"]).ndim == 2 and advantages.shape[1] > 1:
            # TRL cuts a micro-batch to its longest completion, all but advantages that are per token.
            inputs = inputs | {"advantages": advantages[:, : inputs["completion_mask"].shape[1]]}
        own = self._own_loss(model, inputs)
        return super()._compute_loss(model, inputs) if own is None else own  # type: ignore[no-untyped-call]

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> TokenScores:
        with ExitStack() as stack:
            if isinstance(model, FrozenPolicy):
                model = stack.enter_context(model.swapped_in())
            if model is self.model and self._is_sharded:
                model = self.model_wrapped
            stack.enter_context(without_dropout(model, neftune=torch.is_grad_enabled()))

            if any(value is not None for value in extras.values()) or self.args.cast_lm_head_to_fp32:
                self._require_stock("images, or vLLM's candidate sets")
                base = next(transformers_models(unwrap(model)))
                stack.enter_context(forward_restored(base))
                add_fused_lm_head(base, self.temperature, self.args.cast_lm_head_to_fp32, ("log_probs", "entropy"))
                arguments = (input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss)
                scores = TokenScores(*super()._get_per_token_logps_and_entropies(model, *arguments, **extras))
            else:
                rows = self._ours.round.rows_of(self._ours.micro_batch) if self._ours.round else ([], [])
                sequences = Rollouts.split(input_ids, attention_mask, logits_to_keep, *rows)
                parts = sequences.chunks(batch_size or len(input_ids))
                scores = TokenScores.join(
                    [self._score_rollouts(model, part, compute_entropy, compute_aux_loss) for part in parts]
                )

        if self.is_in_train and scores.log_probs.requires_grad:
            # The backward pass may run checkpointed code again. Until it starts, TRL reads `model.training`.
            enter = self._ours.until_backward_ends.enter_context
            scores.log_probs.register_hook(lambda _: enter(without_dropout(model)))
        # NEFTune's noise is in the loss alone, so with it there is a gap by design.
        if self._ours.micro_batch is not None and compute_entropy and self.neftune_noise_alpha is None:
            gap = self._ours.gap.measure(
                self._ours.micro_batch, scores.log_probs, self.model, self.accelerator, self.use_vllm
            )
            if gap is not None:
                self._metrics["train" if self.model.training else "eval"]["logprob_gap"].append(gap)
        return scores

    # ---- Evaluation ----

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        is_numbered = isinstance(dataloader.dataset, NumberedRows)
        rows = len(dataloader.dataset) * self.num_generations_eval if is_numbered else math.inf
        self._ours.evaluation = evaluation = RolloutEvaluation(rows, self.args.process_index, self.args.world_size)
        try:
            output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._ours.evaluation = None
        prefix = args[3] if len(args) > 3 else kwargs.get("metric_key_prefix", "eval")
        figures = evaluation.finish(self._metrics["eval"])
        self._ours.own_figures |= {f"{prefix}_{name}" for name in (*figures, "logprob_gap") if name != "loss"}
        if prefix != "eval":
            # TRL would log the figures of every set under the one prefix.
            figures |= {
                name: values[-1]
                for name, values in self._metrics["eval"].items()
                if values and not math.isnan(values[-1])
            }
            self._metrics["eval"].clear()
        if self.compute_metrics is not None:
            prediction: Any = evaluation.prediction(self.reward_func_names, self.reward_weights)
            figures = denumpify_detensorize(self.compute_metrics(prediction)) | figures
        output.metrics.update({f"{prefix}_{name.removeprefix(f'{prefix}_')}": each for name, each in figures.items()})
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._with_trls_head():
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _on_predicted(self, loss: Tensor | None) -> None:
        if (evaluation := self._ours.evaluation) is not None and evaluation.has_begun and loss is not None:
            evaluation.end_batch(loss, self.loss_type, self._metrics["eval"])

    # ---- Starting, saving and resuming ----

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as `GRPOTrainer.train` does."""
        with self._ours.setting_up:
            self._ours.setting_up.enter_context(checkpointing_where_supported(self.model))
            return super().train(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        self._step, self._buffered_inputs, self._ours.training_round = batches, None, None
        self._ours.order = self._ours.newest_order  # A callback may ask for another loader later.
        if (folder := self._ours.progress.resumed_from) is not None:
            self._step, self._buffered_inputs = load_cycle(folder, batches, self.args)
        return epoch, batches

    def _save_run_files(self, folder: Path) -> None:
        save_cycle(folder, self._step, self._buffered_inputs, self.args)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with as_transformers_model(self.model):
            super().create_model_card(*args, **kwargs)
