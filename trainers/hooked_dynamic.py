"""Dynamic sampling within `GRPOTrainer`: a round stops at its rewards, and goes on with the groups that are kept."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..collators.columns import columns_of
from ..core.rollouts.cycle import MicroBatch, Round
from ..core.rollouts.dynamic import Rollout, fresh_numbers, rewards_of, with_flat_groups_replaced
from ..core.rollouts.rows import ROW_NUMBER
from ..core.sampling.tokens import Completions
from ..core.upstream.attributes import temporarily
from ..errors import SettingError
from .hooked_rollouts import HookedRolloutTrainer


class _Rewarded(Exception):
    """Ends TRL's round once it has its rewards."""


class HookedDynamicTrainer(HookedRolloutTrainer):
    """Replaces a round's groups of equal rewards, if `dynamic_sampling_rounds` allows it."""

    @property
    def _dynamic_rounds(self) -> int:
        return int(getattr(self._settings, "dynamic_sampling_rounds", 0))

    @property
    def _replaces_rows(self) -> bool:
        return bool(self._dynamic_rounds)

    def _play_round(self, rows: Sequence[Any]) -> tuple[Round, MicroBatch]:
        if not (self.model.training and self._replaces_rows):
            return super()._play_round(rows)
        if (dataset := self._ours.rows) is None:
            raise SettingError(
                "dynamic_sampling_rounds draws further prompts at random, which a stream doesn't allow. Pass a list or "
                "a Dataset."
            )

        def own(values: list[Any]) -> list[Any]:
            size = len(values) // self.args.world_size
            return values[self.args.process_index * size :][:size]

        first = self._rollouts(rows)
        used = {each.row.get(ROW_NUMBER, -1) for each in first} - {-1}
        rollouts, share = with_flat_groups_replaced(
            first,
            lambda numbers: self._rollouts(dataset.__getitems__(own(numbers))),
            fresh_numbers(len(dataset), used, f"{self.args.seed} {self._step}"),
            self.reward_weights,
            group_size=self.num_generations,
            processes=self.args.world_size,
            rounds=self._dynamic_rounds,
        )
        metrics = self._metrics["train"]
        metrics["dynamic_sampling/replaced"].append(share)
        metrics["dynamic_sampling/first_reward"].append(rewards_of(first, self.reward_weights).nanmean().item())
        return self._round_of(own(rollouts), torch.tensor([each.rewards for each in rollouts], device=self.args.device))

    def _rollouts(self, rows: Sequence[Any]) -> list[Rollout]:
        """Run a round as far as its rewards. The result covers all processes."""
        current, generate, calculate = self._new_round(rows), self._generate, self._calculate_rewards
        seen: list[Any] = []

        def noting(prompts: list[Any]) -> Any:
            seen.extend([prompts, generate(prompts)])
            return seen[-1]

        def ending(*args: Any, **kwargs: Any) -> Tensor:
            seen.append(calculate(*args, **kwargs).tolist()[self.args.process_index * len(rows) :])
            raise _Rewarded

        unscored = {"_get_per_token_logps_and_entropies": lambda *_, **__: (None, None, None)}
        with suppress(_Rewarded), temporarily(self, _generate=noting, _calculate_rewards=ending, **unscored):
            self._run_round(current)
        (prompts, made, rewards), logged = seen, dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        log_probs = (current.first_turn and current.first_turn.log_probs) or [[]] * len(rows)
        rollouts: list[Rollout] = gather_object(
            [
                Rollout(
                    dict(row),
                    {name: values[place] for name, values in current.prompts.added.items()},
                    prompts[place],
                    tuple(part[place] if isinstance(part, list) and part else None for part in made),
                    log_probs[place],
                    {name: values[place] for name, values in logged.items()},
                    rewards[place],
                )
                for place, row in enumerate(rows)
            ]
        )
        return rollouts

    def _round_of(self, rollouts: list[Rollout], rewards: Tensor) -> tuple[Round, MicroBatch]:
        """Have TRL finish a round whose completions and rewards are known."""
        rows, added, prompts, generated, log_probs, logged, _ = map(list, zip(*rollouts, strict=True))
        current = self._new_round(rows)
        current.prompts.add(columns_of(added))
        made: list[Any] = [
            list(part) if any(each is not None for each in part) else None for part in zip(*generated, strict=True)
        ]
        made[2] = made[2] and [mask or [1] * len(ids) for mask, ids in zip(made[2], made[1], strict=True)]
        current.first_turn = Completions(made[1], log_probs)
        self._pending_extra_logs.update(columns_of(logged))
        known = {"_generate": lambda _: tuple(made), "_calculate_rewards": lambda *_, **__: rewards}
        # The environments have played their part, and must not be reset again.
        observed = prompts if self.environments else None
        with temporarily(self, **known, environment_factories=None, environments=None):
            return current, self._run_round(current, observed)
