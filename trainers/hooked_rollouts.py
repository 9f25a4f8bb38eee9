"""The half of `GRPOTrainer` that makes a round of completions, with its private methods turned into named hooks."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from transformers.utils.chat_template_utils import get_json_schema
from trl.models.utils import unwrap_model_for_generation
from trl.trainer.grpo_trainer import GRPOTrainer

from ..collators.text import without_second_bos
from ..core.checks.launch import refuse_fsdp1
from ..core.loading.frames import as_rows
from ..core.model.forward import transformers_models
from ..core.model.modes import evaluating
from ..core.model.stand_ins import (
    NO_IMAGE_TOKEN,
    as_trl_policy,
    checkpointing_where_supported,
    with_context_length,
    without_checkpointing_switches,
)
from ..core.rollouts.advantages import weighted_rewards, without_rounding
from ..core.rollouts.conditions import Conditions, as_rewritten, without_images
from ..core.rollouts.cycle import (
    PLACE,
    Cycle,
    MicroBatch,
    Round,
    load_cycle,
    optimizer_steps,
    save_cycle,
    with_groups_together,
)
from ..core.rollouts.evaluation import RolloutEvaluation
from ..core.rollouts.rows import (
    ENV_MASK,
    NumberedRows,
    PromptOrder,
    Prompts,
    check_rewards,
    check_sizes,
    dataset_for_trl,
)
from ..core.rollouts.stalls import StallMonitor
from ..core.rollouts.stops import STOPPED, with_stops_marked
from ..core.sampling.tokens import Completions
from ..core.settings import OwnState
from ..core.signatures import by_name
from ..core.upstream.attributes import temporarily
from .hooked import HookedTrainer
from .hooked_loop import RunState

_FEATURES_FOR_TOKEN_IDS = "tools environment_factories rollout_func use_vllm use_transformers_continuous_batching"


@dataclass
class RolloutState(RunState):
    """
    Attributes:
        round: The round of generation that the rows being scored come from.
        micro_batch: What the loss is computed on. None during generation, where TRL scores all the rows in order.
        rows: The training rows, unless they are a stream.
        resumed: What a checkpoint held of the round that it was saved in.
    """

    round: Round | None = None
    training_round: Round | None = None
    micro_batch: MicroBatch | None = None
    first_step_in_window: int = 0
    order: PromptOrder | None = None
    newest_order: PromptOrder | None = None
    rows: NumberedRows | None = None
    resumed: Cycle | None = None
    stalls: StallMonitor = field(default_factory=StallMonitor)
    evaluation: RolloutEvaluation | None = None


def no_reward(prompts: Sequence[Any], **_: Any) -> list[float]:
    """TRL insists on a reward function, even for a loss that reads no advantages."""
    return [0.0] * len(prompts)


class HookedRolloutTrainer(HookedTrainer, GRPOTrainer):
    """Loads prompts, and has them sampled and rewarded. It builds no reference, which TRL would reload by name."""

    args: Any
    train_dataset: Any
    num_generations: int
    num_generations_eval: int
    _buffered_inputs: Any
    _logs: Any
    _metrics: Any
    _step: int
    _ours = OwnState(RolloutState)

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
        """A completion for each prompt. `prompts` are their rows, where those are known."""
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

    def _note_tools(self, prompts: Prompts, chats: list[Any], tools: list[str]) -> None:
        """Called with the chats as an environment has left them, and with the schemas of each one's tools as JSON."""

    def _prepared(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """A round's micro-batches as they are to be trained on."""
        return micro_batches

    @property
    def _replaces_rows(self) -> bool:
        """Whether a round may train on other rows than the loader's, which a checkpoint then has to name."""
        return False

    # ---- TRL's private state, under names of ours ----

    @property
    def _has_rewards(self) -> bool:
        return self.reward_funcs != [no_reward]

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
        rows = NumberedRows(self._remove_unused_columns(dataset) if isinstance(dataset, Dataset) else dataset)
        self._ours.rows = rows if training else self._ours.rows
        return rows

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        self._ours.newest_order = PromptOrder(sampler) if self.shuffle_dataset else None
        return sampler

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._ours.order is not None:
            self._ours.order.go_to(kwargs["epoch"])
        super()._run_epoch(*args, **kwargs)

    def _new_round(self, rows: Sequence[Any]) -> Round:
        size, name = (self.num_generations, "train_dataset")
        if not self.model.training:
            size, name = self.num_generations_eval, "the evaluation data"
        prompts = Prompts(rows, size, self.accelerator.process_index, name)
        conditions = self._read_conditions(prompts)
        self._check_prompts(prompts)
        return Round(prompts, self._step - self._step % self._cycle_length, conditions)

    def _round_again(self, rows: Sequence[Any]) -> Round:
        """After a resume, the rows come from the loader, which repeats them for every step of a cycle."""
        cycle, self._ours.resumed = self._ours.resumed or Cycle(0, None), None
        current = self._new_round(
            self._ours.rows.__getitems__(cycle.numbers) if cycle.numbers and self._ours.rows else rows
        )
        current.prompts.add(cycle.added or {})
        return current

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
            (scored,) = self._prepared([super()._prepare_inputs(generation_batch)])
            self._ours.micro_batch = scored
            if evaluation is not None:
                evaluation.mask_repeats(scored, self.accelerator.gather)
            return scored
        earlier = self._buffered_inputs
        super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is not earlier:
            self._ours.training_round = self._ours.round
            # These losses are means over a micro-batch, so they depend on which rows share one.
            by_micro_batch = self._entropy_bonus_enabled or self.aux_loss_enabled or self.top_entropy_quantile < 1
            if not (by_micro_batch or self.loss_type == "bnpo"):
                start = self._step - self._step % self._cycle_length - self._ours.first_step_in_window
                self._buffered_inputs = with_groups_together(self._buffered_inputs, optimizer_steps(start, self.args))
            self._buffered_inputs = self._prepared(self._buffered_inputs)
        self._ours.round = self._ours.training_round = self._ours.training_round or self._round_again(generation_batch)
        self._ours.micro_batch = self._buffered_inputs[self._step % self.args.steps_per_generation]
        return self._ours.micro_batch

    def _generate_and_score_completions(self, inputs: Sequence[Any]) -> MicroBatch:
        if self._ours.evaluation is not None and not self._ours.evaluation.has_begun:
            self._ours.evaluation.begin_batch(len(inputs))
        current, output = self._play_round(inputs)
        self._watch(current, output)
        if (
            self.model.training
            and current.rewards is not None
            and self.multi_objective_aggregation == "sum_then_normalize"
        ):
            rewards = weighted_rewards(current.rewards, self.reward_weights).view(-1, self.num_generations)
            output["advantages"] = without_rounding(output["advantages"], rewards, self.args.process_index)
        if self._ours.evaluation is not None:
            self._ours.evaluation.mask_repeats(output, self.accelerator.gather)
        if current.rewards is not None and (own := self._own_advantages(output, current.rewards, current.prompts)):
            output["advantages"], logged = own[0], self._logs["advantages"]
            kept = list(logged)[: -len(own[1])]
            logged.clear()
            logged.extend([*kept, *own[1].tolist()])
        return output

    def _play_round(self, rows: Sequence[Any]) -> tuple[Round, MicroBatch]:
        current = self._new_round(rows)
        return current, self._run_round(current)

    def _run_round(self, current: Round, prompts: Sequence[Any] | None = None) -> MicroBatch:
        """TRL's round on these rows. `prompts` replace their own."""
        self._ours.round, self._ours.micro_batch = current, None
        calculate, rows = self._calculate_rewards, self._rows_for_trl(current)
        rows = rows if prompts is None else [row | {"prompt": each} for row, each in zip(rows, prompts, strict=True)]

        def noting_rewards(_: Any, *args: Any, **kwargs: Any) -> Tensor:
            # This goes around any override of the method, so the rewards are those that TRL goes on with.
            current.rewards = calculate(current.prompts.rows, *args, **kwargs)
            return current.rewards

        ends = [*self.eos_token_ids, STOPPED] if self._stop_strings else self.eos_token_ids
        stand_ins = temporarily(self, _calculate_rewards=noting_rewards, eos_token_ids=ends)
        with without_checkpointing_switches(self.model), stand_ins:
            return current.marked(super()._generate_and_score_completions(rows))

    def _watch(self, current: Round, scored: MicroBatch) -> None:
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name in () if self._has_rewards else [name for name in metrics if "reward" in name]:
            del metrics[name]
        if self.model.training and self.is_world_process_zero():
            rewards = current.rewards if self._has_rewards and self.num_generations > 1 else None
            if rewards is not None:
                rewards = weighted_rewards(rewards, self.reward_weights).view(-1, self.num_generations)
            steps = self._cycle_length / self.args.gradient_accumulation_steps
            sample = self._logs["prompt"][0], self._logs["completion"][0]
            self._ours.stalls.add_round(steps, scored["num_items_in_batch"], rewards, sample)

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
        if current and (self.tools or self.environments) and len(prompts) == len(current.prompts.rows):
            self._note_tools(current.prompts, copy.deepcopy(prompts), self._tool_schemas(len(prompts)))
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
        multimodal_fields = dict(multimodal_fields or {})
        places = multimodal_fields.pop(PLACE, None)
        if images is not None or self.use_vllm or self.use_transformers_continuous_batching:
            self._require_stock("images" if images is not None else "vLLM or continuous batching")
            generate: Any = super()._generate_single_turn
            with evaluating(self.model):
                return generate(prompt_ids, images, multimodal_fields, *args, **kwargs)
        current = self._ours.round if self._ours.round and self._ours.round.first_turn is None else None
        prompts = current.prompts if current else None
        if places is not None and self._ours.round:
            prompts = self._ours.round.prompts.take(places.tolist())
        completions = self._sample_rollouts(prompt_ids, prompts)
        if current:
            current.first_turn = completions
        if self._stop_strings:
            return with_stops_marked(prompt_ids, completions.ids, self._tokenizer, self._stop_strings), None, None
        return completions.ids, None, None

    def _generate(self, prompts: list[Any]) -> Any:
        made = list(super()._generate(prompts))
        if (current := self._ours.round) is not None and len(prompts) == len(current.prompts.rows):
            if (written := current.prompts.added.get(ENV_MASK)) is not None:
                # The turns after a tool's call follow the one that the mask is for.
                later = [mask[len(own) :] for own, mask in zip(written, made[2] or written, strict=True)]
                made[2] = [[*map(int, own), *rest] for own, rest in zip(written, later, strict=True)]
            # TRL sets these in the rows itself. As added columns, they are saved too.
            fields = {
                name: each for name, each in made[6].items() if isinstance(each, list) and len(each) == len(prompts)
            }
            current.prompts.add(fields)
        return tuple(made)

    def _tool_schemas(self, rows: int) -> list[str]:
        tools = (
            [self._env_tools[name] for name in self._batch_environments] if self.environments else [self.tools] * rows
        )
        return [json.dumps([get_json_schema(tool) if callable(tool) else tool for tool in each]) for each in tools]

    def _tool_call_loop(self, prompts: Any, *args: Any) -> Any:
        *rest, images, fields = args
        # TRL gives a later turn the fields of the rows that go on, and this one says which those are.
        fields = fields if images is not None else {**fields, PLACE: torch.arange(len(prompts))}
        turn, stand_in = self._generate_single_turn, ExitStack()

        def with_own_config(*args: Any, **kwargs: Any) -> Any:
            stand_in.close()
            result = turn(*args, **kwargs)
            stand_in.enter_context(with_context_length(self.model))
            return result

        with stand_in, temporarily(self, _generate_single_turn=with_own_config):
            stand_in.enter_context(with_context_length(self.model))
            loop: Any = super()._tool_call_loop
            return loop(prompts, *rest, images, fields)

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

    # ---- Starting, saving and resuming ----

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as `GRPOTrainer.train` does."""
        with self._ours.setting_up:
            self._ours.setting_up.enter_context(checkpointing_where_supported(self.model))
            return super().train(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        self._step, self._buffered_inputs, self._ours.training_round = batches, None, None
        self._ours.resumed, self._ours.stalls = None, StallMonitor()
        self._ours.order = self._ours.newest_order  # A callback may ask for another loader later.
        if (folder := self._ours.progress.resumed_from) is not None:
            self._ours.resumed = load_cycle(folder, batches, self.args)
            self._step, self._buffered_inputs = self._ours.resumed[:2]
        return epoch, batches

    def load_model(self, folder: str | os.PathLike[str]) -> None:
        super().load_model(folder)
        self._last_loaded_step = -1  # TRL sends vLLM the weights only when the step differs from this.

    def _load_weights(self, *args: Any) -> None:
        super()._load_weights(*args)
        self._last_loaded_step = -1

    def _save_run_files(self, folder: Path) -> None:
        cycle = Cycle(self._step, self._buffered_inputs)
        if (current := self._ours.training_round) is not None:
            numbers = current.prompts.numbers if self._replaces_rows else None
            cycle = cycle._replace(numbers=numbers, added=current.prompts.added)
        save_cycle(folder, cycle, self.args)
