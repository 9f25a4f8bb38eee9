"""The one module that touches TRL's private methods and attributes. A test pins their signatures.

`Bridge` leaves rewards, advantages, losses and logging to TRL, and sends sampling and scoring to two methods that
know nothing of it.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.models.utils import unwrap_model_for_generation
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from ...core.modes import evaluating, without_dropout
from ...core.rollouts.cycle import PLACE, MicroBatch, load_cycle, save_cycle, with_groups_together
from ...core.rollouts.evaluation import Evaluation
from ...core.rollouts.gap import SAMPLED, gap_sum_and_count, padded_log_probs
from ...core.rollouts.policy import checkpointing_switches, expected_attributes, transformers_models
from ...core.rollouts.reference import FrozenPolicy
from ...core.rollouts.rows import ROW_NUMBER, NumberedRows, PromptOrder, Prompts
from ...core.rollouts.scores import Scores, Sequences
from ...core.sampling.tokens import Completions, is_full_precision
from ...core.upstream.engine import shards_parameters, unwrap
from ...core.upstream.stand_ins import lent
from ...errors import DataError, LossError, SettingError
from ..safety.mixin import SafeTrainer

logger = logging.getLogger(__name__)


class Bridge(SafeTrainer, GRPOTrainer):
    """`GRPOTrainer`, sampling through `_sample` and scoring through `_score`."""

    args: Any
    model: Any
    train_dataset: Any
    num_generations: int
    num_generations_eval: int
    _signature_columns: Any
    _buffered_inputs: Any
    _step: int
    # The rows being generated for, and those that the buffered micro-batches came from.
    _prompts: Prompts | None = None
    _cycle_prompts: Prompts | None = None
    # What the loss is computed on. None during generation, where TRL scores all the rows in order.
    _micro_batch: MicroBatch | None = None
    # From the start of a round of generation until TRL has split it.
    _first_turn: Completions | None = None
    _generated: MicroBatch | None = None
    _until_step_ends: ExitStack | None = None
    _window_start = 0
    _order: PromptOrder | None = None
    _newest_order: PromptOrder | None = None
    _evaluation: Evaluation | None = None
    _warned_of_gap = False

    def _sample(self, prompt_ids: list[list[int]], prompts: Prompts | None) -> Completions:
        """A completion for each prompt. After a tool call only some rows go on, and `prompts` is None."""
        raise NotImplementedError

    def _score(self, model: nn.Module, sequences: Sequences, entropy: bool, aux_loss: bool) -> Scores:
        """What `model`, which an engine may have wrapped, makes of the completions."""
        raise NotImplementedError

    def _require_stock(self, feature: str) -> None:
        """Raise unless TRL's own path, which bypasses the policy's forward, computes the same function."""
        raise NotImplementedError

    def _prompt_ids(self, prompts: Prompts) -> list[list[int]] | None:
        """The prompts' tokens, or None to let TRL tokenize them."""
        return None

    def _check_prompts(self, prompts: Prompts) -> None:
        """Check or complete the rows of a generation batch before TRL reads them."""

    @property
    def _text_tokenizer(self) -> Any:
        return self._tokenizer

    # Data

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[no-untyped-call]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, "prompt_embeds", ROW_NUMBER]))

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        if not isinstance(dataset, torch.utils.data.IterableDataset):
            dataset = NumberedRows(dataset)
        return super()._get_dataloader(dataset, description, *args, **kwargs)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        rows = len(self.train_dataset if dataset is None else dataset)
        if rows < (needed := self.args.generation_batch_size // self.num_generations):
            raise DataError(
                f"train_dataset has {rows} prompts, but each round of generation takes {needed}: generation_batch_size "
                f"{self.args.generation_batch_size} over num_generations {self.num_generations}. Add prompts, lower "
                "the batch size or the accumulation, or raise num_generations."
            )
        sampler = super()._get_train_sampler(dataset)
        if self.shuffle_dataset:
            self._newest_order = PromptOrder(sampler)
        return sampler

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        rows = self.args.per_device_eval_batch_size * self.accelerator.num_processes
        if rows % self.num_generations_eval:
            raise SettingError(
                f"An evaluation batch has {rows} rows, which isn't a whole number of groups of "
                f"{self.num_generations_eval}. Change per_device_eval_batch_size or num_generations_eval."
            )
        return super()._get_eval_sampler(eval_dataset)

    def _read_prompts(self, rows: Sequence[Any]) -> Prompts:
        size, name = (self.num_generations, "train_dataset")
        if not self.model.training:
            size, name = self.num_generations_eval, "the evaluation data"
        prompts = Prompts(rows, size, self.accelerator.process_index, name)
        self._check_prompts(prompts)
        return prompts

    # Generation

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, Mapping):
            # Already collated, so only to be moved to the device.
            return self._prepare_input(generation_batch)
        if not self.model.training:
            self._micro_batch = super()._prepare_inputs(generation_batch)
            return self._micro_batch
        if self._buffered_inputs and self._cycle_prompts is None:
            # After a resume. The loader repeats a generation batch for every step of its cycle.
            self._cycle_prompts = self._read_prompts(generation_batch)
        self._generated = None
        inputs = super()._prepare_inputs(generation_batch)
        generated, self._generated = self._generated, None
        if generated is not None:
            self._cycle_prompts = self._prompts
            if self._may_regroup(generated):
                self._buffered_inputs = with_groups_together(generated, self._buffered_inputs, self._optimizer_steps())
                inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        self._prompts, self._micro_batch = self._cycle_prompts, inputs
        return inputs

    def _may_regroup(self, generated: MicroBatch) -> bool:
        """Whether the loss is the same however an optimizer step's rows are split."""
        by_micro_batch = self._entropy_bonus_enabled or self.aux_loss_enabled or self.top_entropy_quantile < 1
        return not (by_micro_batch or self.loss_type == "bnpo" or "num_images" in generated)

    def _optimizer_steps(self) -> list[tuple[int, ...]]:
        """For each micro-batch of the cycle that starts now, the optimizer steps that it will be part of."""
        size, accumulation = self.args.steps_per_generation, self.args.gradient_accumulation_steps
        start = self._step - self._step % self._cycle_length - self._window_start
        passes = range(start, start + self._cycle_length, size)
        return [tuple((first + index) // accumulation for first in passes) for index in range(size)]

    @property
    def _cycle_length(self) -> int:
        return int(self.args.steps_per_generation * self.num_iterations)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._window_start = self._step
        return super().get_batch_samples(*args, **kwargs)

    def _generate_and_score_completions(self, inputs: Sequence[Any]) -> MicroBatch:
        self._prompts, self._first_turn, self._micro_batch = self._read_prompts(inputs), None, None
        with lent(self.model, **checkpointing_switches()):
            output: MicroBatch = super()._generate_and_score_completions(self._prompts.rows)
        ids = output["completion_ids"]
        known = self._first_turn and self._first_turn.log_probs
        output[SAMPLED] = output.get("sampling_per_token_logps", padded_log_probs(known or [None] * len(ids), ids))
        output[PLACE] = torch.arange(len(ids), device=ids.device)
        if self._evaluation is not None:
            self._evaluation.mask_repeats(output, self.accelerator.gather)
        self._generated = dict(output)
        return output

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        ids = self._prompts and self._prompt_ids(self._prompts)
        return super()._tokenize_prompts(prompts) if ids is None else (ids, None, {})

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, multimodal_fields: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if images is not None or self.use_vllm or self.use_transformers_continuous_batching:
            self._require_stock("images" if images is not None else "vLLM or continuous batching")
            generate: Any = super()._generate_single_turn
            with evaluating(self.model):
                return generate(prompt_ids, images, multimodal_fields, *args, **kwargs)
        completions = self._sample(prompt_ids, self._prompts if self._first_turn is None else None)
        self._first_turn = self._first_turn or completions
        return completions.ids, None, None

    @contextmanager
    def _gathered_for_generation(self) -> Iterator[bool]:
        """Gather ZeRO-3's parameters if the settings ask for it. Yields whether the model is sharded still."""
        gather = self.is_deepspeed_enabled and self.args.ds3_gather_for_generation and self.deepspeed is not None
        if gather and shards_parameters(self):
            with unwrap_model_for_generation(self.model_wrapped, self.accelerator):
                yield False
        else:
            yield shards_parameters(self)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        rewards: Tensor = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        if self._prompts is not None and rewards.isinf().any():
            row, function = rewards.isinf().nonzero()[0].tolist()
            rows = gather_object([(self._prompts.describe(place), text) for place, text in enumerate(completions)])
            raise LossError(
                f"The reward function {self.reward_func_names[function]!r} returned {rewards[row, function].item()} "
                f"for {rows[row][0]}, with the completion {rows[row][1]!r:.80}. Return a finite number, or None to "
                "leave the completion unscored."
            )
        if self._evaluation is not None:
            lengths = self.accelerator.gather(torch.tensor(list(map(len, completion_ids_list)), device=rewards.device))
            self._evaluation.unscore_repeats(rewards, self.reward_func_names, None if self.tools else lengths)
        return rewards

    # Scoring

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
    ) -> Scores:
        with ExitStack() as stack:
            if isinstance(model, FrozenPolicy):
                model = stack.enter_context(model.swapped_in())
            if model is self.model and shards_parameters(self):
                model = self.model_wrapped
            stack.enter_context(without_dropout(model))

            if any(value is not None for value in extras.values()) or self.args.cast_lm_head_to_fp32:
                self._require_stock("images, or vLLM's candidate sets")
                stack.enter_context(self._with_fused_head(model))
                arguments = (input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss)
                scores = Scores(*super()._get_per_token_logps_and_entropies(model, *arguments, **extras))
            else:
                places = self._micro_batch.get(PLACE) if self._micro_batch else None
                sequences = Sequences.split(input_ids, attention_mask, logits_to_keep, self._prompts, places)
                parts = sequences.chunks(batch_size or len(input_ids))
                scores = Scores.join([self._score(model, part, compute_entropy, compute_aux_loss) for part in parts])

        if (until_end := self._until_step_ends) is not None and scores.log_probs.requires_grad:
            # The backward pass may run checkpointed code again. Until it starts, TRL reads `model.training`.
            scores.log_probs.register_hook(lambda _: until_end.enter_context(without_dropout(model)))
        if self._micro_batch is not None and compute_entropy:
            self._log_gap(self._micro_batch, scores.log_probs.detach())
        return scores

    @contextmanager
    def _with_fused_head(self, model: nn.Module) -> Iterator[None]:
        base: PreTrainedModel = next(transformers_models(unwrap(model)))
        with lent(base, forward=base.forward):
            add_fused_lm_head(base, self.temperature, self.args.cast_lm_head_to_fp32, ("log_probs", "entropy"))
            yield

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = inputs
        return super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        with ExitStack() as stack, lent(self, _until_step_ends=stack):
            loss: Tensor = super().training_step(model, inputs, num_items_in_batch)
        return loss

    def _log_gap(self, batch: MicroBatch, log_probs: Tensor) -> None:
        """Log how far scoring is from the sampler at the same weights, in nats a token."""
        total, count = self.accelerator.reduce(gap_sum_and_count(batch, log_probs), "sum").tolist()
        if not count:
            return
        gap = total / count
        self._metrics["train" if self.model.training else "eval"]["logprob_gap"].append(gap)
        if self._warned_of_gap or gap <= 0.01:
            return
        # Half precision alone gives a few hundredths.
        if gap > 0.1 or (is_full_precision(self.model, self.args.device) and not self.use_vllm):
            self._warned_of_gap = True
            logger.warning(
                f"logprob_gap is {gap:.3g} nats a token: completions are sampled from another distribution than the "
                "policy's forward gives, so the gradient is biased. If the policy has a generate of its own, make it "
                "run the same forward, or remove it."
            )

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        is_numbered = isinstance(dataloader.dataset, NumberedRows)
        rows = len(dataloader.dataset) * self.num_generations_eval if is_numbered else math.inf
        evaluation = Evaluation(rows, self.accelerator.process_index, self.accelerator.num_processes)
        with lent(self, _evaluation=evaluation):
            output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        loss = evaluation.finish(self._metrics["eval"])
        output.metrics.update({name: loss for name in output.metrics if name.endswith("_loss")})
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self._evaluation.begin_batch(len(inputs))
        output = super().prediction_step(model, inputs, *args, **kwargs)
        self._evaluation.end_batch(output[0], self.loss_type, self._metrics["eval"])
        return output

    # Checkpoints

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        self._step, self._buffered_inputs, self._cycle_prompts = batches, None, None
        # A callback may ask for another loader later.
        self._order = self._newest_order
        return epoch, batches

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._order is not None:
            self._order.go_to(kwargs["epoch"])
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _batch_layout(self) -> list[int]:
        sizes = (self.args.per_device_train_batch_size, self.args.steps_per_generation, self.num_iterations)
        return [self.accelerator.num_processes, self.num_generations, *sizes]

    def _save_extra(self, folder: Path) -> None:
        super()._save_extra(folder)
        if not self.args.save_only_model:
            unfinished = self._buffered_inputs if self._step % self._cycle_length else None
            save_cycle(folder, self.args.process_index, self._step, unfinished or [], self._batch_layout())

    def _load_extra(self, folder: Path) -> None:
        super()._load_extra(folder)
        saved = load_cycle(folder, self.args.process_index, self._batch_layout(), self.args.device)
        if not self.args.ignore_data_skip and all(gather_object([saved is not None])):
            self._step, self._buffered_inputs = saved  # type: ignore[misc]
        elif self._step % self._cycle_length:
            logger.warning(
                f"{folder} was saved in the middle of a generation cycle, and has no completions for these batch "
                "sizes and processes. They are sampled again, so the run won't continue exactly."
            )
        else:
            # With no buffer at all, TRL would guess the step, wrongly after an epoch that ended on a short one.
            self._buffered_inputs = []

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with lent(self.model, **expected_attributes(self.model)):
            super().create_model_card(*args, **kwargs)
