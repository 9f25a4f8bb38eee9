"""The settings of the GRPO trainers."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.import_utils import is_torch_bf16_gpu_available
from trl.trainer.grpo_config import GRPOConfig

from ..core.settings import SafetySettings, fused_kernels_setting, setting
from ..errors import SettingError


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
    dynamic_sampling_rounds: int = setting(
        0, "The most further rounds of sampling in which to replace groups whose rewards are all equal.", kw_only=True
    )
    eval_generation_kwargs: dict[str, Any] | None = setting(
        None, "What to use in place of generation_kwargs' entries in evaluation, such as do_sample=False.", kw_only=True
    )

    def __post_init__(self) -> None:
        if self.dynamic_sampling_rounds < 0:
            raise SettingError(f"dynamic_sampling_rounds is {self.dynamic_sampling_rounds}, but can't be negative.")
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None and (on_cpu or not _has_bf16()):
            self.bf16 = False
        if on_cpu:
            self.dataloader_pin_memory = False
        size = self.num_generations
        self.num_generations = _One(1) if size == 1 else size
        super().__post_init__()
        self.num_generations = size


class _One(int):
    """Passes TRL's check for at least two completions of a prompt, which only its advantages need."""

    def __lt__(self, other: int) -> bool:
        return False


def _has_bf16() -> bool:
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(is_torch_bf16_gpu_available())


def check_groups(config: Any, needs_differences: bool, has_rewards: bool) -> None:
    if needs_differences and config.num_generations < 2:
        raise SettingError(
            "With num_generations=1 every advantage is 0. Raise it, pass a loss that reads no advantages, or override "
            "compute_advantages."
        )
    if getattr(config, "dynamic_sampling_rounds", 0) and not (has_rewards and config.num_generations > 1):
        raise SettingError(
            "dynamic_sampling_rounds compares a group's rewards, so it needs rewards and num_generations above 1."
        )
