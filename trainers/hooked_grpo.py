"""The half of `GRPOTrainer` that scores and evaluates, with its private methods turned into named hooks.

Rewards, advantages, losses and logging stay TRL's. Sampling and scoring go to two hooks that know nothing of it.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd
import torch
from accelerate import DistributedType
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import denumpify_detensorize
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from ..core.fast.report import SKIPPED_ROWS
from ..core.model.engines import inside_forward
from ..core.model.forward import own_module, transformers_models
from ..core.model.modes import without_dropout
from ..core.objective.diagnosis import TermGradients
from ..core.objective.terms import SOLE_TERM
from ..core.rollouts.batches import with_advantages_cut
from ..core.rollouts.cycle import MicroBatch
from ..core.rollouts.evaluation import RolloutEvaluation
from ..core.rollouts.gap import GapMonitor
from ..core.rollouts.outputs import Scored
from ..core.rollouts.reference import FrozenPolicy
from ..core.rollouts.rows import NumberedRows
from ..core.rollouts.scores import Rollouts, TokenScores
from ..core.rollouts.skipping import Skipping
from ..core.rollouts.stalls import StallMonitor
from ..core.scoring.outputs import TokenOutputs
from ..core.settings import OwnState
from ..core.signatures import overrides
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import unwrap
from ..losses.term import Term
from ..models.boundary.interception import Interception, forward_restored
from .grpo_token_loss import token_losses
from .hooked_dynamic import HookedDynamicTrainer
from .hooked_rollouts import RolloutState

_AROUND_THE_LOSS = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


@dataclass
class ScoringState(RolloutState):
    """
    Attributes:
        kept: While a loss of the user's is being given its outputs, where the policy's go.
        is_quiet: Whether the policy runs out of its turn, so that nothing is to be logged.
        skipping: While TRL's loss runs, the rows that it needs no gradient of.
    """

    gap: GapMonitor = field(default_factory=GapMonitor)
    until_backward_ends: ExitStack = field(default_factory=ExitStack)
    kept: list[TokenOutputs] | None = None
    is_quiet: bool = False
    skipping: Skipping | None = None


class HookedGRPOTrainer(HookedDynamicTrainer):
    """The parent of the GRPO trainers."""

    _ours = OwnState(ScoringState)
    _lower_is_better = ("kl", "logprob_gap", "clipped_ratio")

    # ---- The hooks ----

    def _score_rollouts(self, model: nn.Module, sequences: Rollouts, entropy: bool, aux_loss: bool) -> TokenScores:
        """What `model`, which an engine may have wrapped, makes of the completions."""
        raise NotImplementedError

    def _own_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor | None:
        """A micro-batch's loss, or None to use TRL's."""
        return None

    # ---- TRL's private state, under names of ours ----

    def _micro_batches_in_step(self) -> list[MicroBatch]:
        steps = range(
            self._ours.first_step_in_window, self._ours.first_step_in_window + self.current_gradient_accumulation_steps
        )
        return [self._buffered_inputs[step % self.args.steps_per_generation] for step in steps]

    def _scored(self, model: nn.Module, batch: MicroBatch) -> Scored:
        """Run TRL's loss, and keep what the policy returned."""
        self._ours.micro_batch, score = batch, self._get_per_token_logps_and_entropies
        seen: list[TokenScores] = []
        kept: list[TokenOutputs] = []

        def noting(*args: Any, **kwargs: Any) -> TokenScores:
            with temporarily(self._ours, kept=kept):
                seen.append(TokenScores(*score(*args, **kwargs)))
            return seen[-1]

        loss = self._trls_loss(model, batch, noting, self._ours.is_quiet)
        scores = seen[-1]

        def loss_for(log_probs: Tensor) -> Term:
            return self._trls_loss(model, batch, lambda *_, **__: scores._replace(log_probs=log_probs), quietly=True)

        per_token = partial(token_losses, self, batch, entropy=scores.entropy)
        return Scored(batch, scores, kept.pop() if len(kept) == 1 else None, loss, loss_for, per_token)

    def _trls_loss(self, model: nn.Module, batch: MicroBatch, score: Any, quietly: bool) -> Term:
        quiet = {"_metrics": defaultdict(lambda: defaultdict(list)), "use_adaptive_entropy": False}
        with temporarily(self, _get_per_token_logps_and_entropies=score, **quiet if quietly else {}):
            loss = super()._compute_loss(model, batch)  # type: ignore[no-untyped-call]
        if self._ours.evaluation is not None:
            return self._ours.evaluation.as_term(loss, self.loss_type, batch)
        return Term(loss * (self.current_gradient_accumulation_steps if self.model.training else 1))

    def _without_dropout_in_backward(self, model: nn.Module, start: Tensor) -> None:
        """The backward pass may run checkpointed code again. Until it starts, TRL reads `model.training`."""
        if self.is_in_train and start.requires_grad:
            enter = self._ours.until_backward_ends.enter_context
            start.register_hook(lambda _: enter(without_dropout(model)))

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
        inputs = with_advantages_cut(inputs)
        if (own := self._own_loss(model, inputs)) is not None:
            return own
        with temporarily(self._ours, skipping=self._skipping(inputs)):
            return super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]

    def _skipping(self, inputs: MicroBatch) -> Skipping | None:
        """Which rows needn't be trained on, where it is certain that the advantage is a factor of their whole loss."""
        if not self.model.training or not torch.is_grad_enabled():
            return None
        is_trls = getattr(super()._compute_loss, "__func__", None) is GRPOTrainer._compute_loss
        reason = self._scorer.paths.off
        if not is_trls or any(overrides(self, name) for name in _AROUND_THE_LOSS):
            reason = reason or "an override may use the rows whose advantage is 0"
        elif self.beta or self._entropy_bonus_enabled or self.aux_loss_enabled:
            reason = reason or "a KL term, an entropy bonus or a router's loss gives every row a gradient"
        elif self.neftune_noise_alpha is not None:
            reason = reason or "NEFTune's noise depends on the batch"
        self._scorer.paths.report.note(SKIPPED_ROWS, reason)
        if reason or self._ours.term_gradients:
            return None
        # An engine waits for every gradient, and an optimizer treats a gradient of zeros otherwise than none.
        is_alone = self.accelerator.distributed_type == DistributedType.NO
        waiting = [
            each for each in self.model.parameters() if each.requires_grad and not (is_alone and each.grad is not None)
        ]
        return Skipping.of(inputs, waiting, self._is_sharded)

    def compute_loss_context_manager(self) -> ExitStack:
        stack = super().compute_loss_context_manager()
        stack.enter_context(self._scorer.paths.watching(self.model, False, not overrides(self, "training_step")))
        return stack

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
        measured = self._ours.micro_batch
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
                labels = None if self._ours.kept is None else (self._ours.micro_batch or {}).get("labels")
                sequences = Rollouts.split(input_ids, attention_mask, logits_to_keep, *rows, labels)

                def score(module: nn.Module, some: Rollouts) -> TokenScores:
                    parts = some.chunks(batch_size or len(input_ids))
                    return TokenScores.join(
                        [self._score_rollouts(module, part, compute_entropy, compute_aux_loss) for part in parts]
                    )

                if (skipping := self._ours.skipping) is None:
                    scores = score(model, sequences)
                elif self._is_sharded:
                    scores, measured = skipping.scores(sequences, partial(score, model)), skipping.as_measured()
                else:
                    # However many calls that takes on this process, the engine sees one.
                    found = inside_forward(
                        model, lambda m: (tuple(skipping.scores(sequences, partial(score, m))), None)
                    )
                    scores, measured = TokenScores(*found[0]), skipping.as_measured()

        self._without_dropout_in_backward(model, scores.log_probs)
        # NEFTune's noise is in the loss alone, so with it there is a gap by design.
        if measured is not None and compute_entropy and self.neftune_noise_alpha is None:
            gap = self._ours.gap.measure(measured, scores.log_probs, self.model, self.accelerator, self.use_vllm)
            if gap is not None:
                self._metrics["train" if self.model.training else "eval"]["logprob_gap"].append(gap)
        return scores

    def _rehearse_step(self, gradients: TermGradients, modes: Callable[[], None]) -> dict[str, Any]:
        steps, logs = self.args.gradient_accumulation_steps, copy.deepcopy(self._logs)
        own = {"_step": 0, "_buffered_inputs": [], "_logs": logs, "_metrics": defaultdict(lambda: defaultdict(list))}
        own |= {"current_gradient_accumulation_steps": steps}
        own |= {"is_in_train": True, "use_adaptive_entropy": False}
        rounds = dict.fromkeys(("round", "training_round", "micro_batch", "newest_order", "resumed"))
        rounds |= {"first_step_in_window": 0, "stalls": StallMonitor()}
        with temporarily(self, **own), temporarily(self._ours, **rounds), self._first_batches() as batches:
            for self._step, rows in enumerate(islice(batches, steps)):
                modes()
                with self._ours.until_backward_ends, self._with_trls_head():
                    inputs = self._prepare_inputs(rows)
                    with self.compute_loss_context_manager():
                        loss = self.compute_loss(self.model, inputs)
                    gradients.end_batch(loss, SOLE_TERM, "override")
        columns = {"prompt": logs["prompt"], "completion": logs["completion"], "advantage": logs["advantages"]}
        columns |= {f"reward {name}": values for name, values in logs["rewards"].items() if self._has_rewards}
        return {"group": pd.DataFrame({name: list(values)[: self.num_generations] for name, values in columns.items()})}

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
