"""The settings of the GRPO trainers."""

from dataclasses import dataclass

import torch
from transformers.utils.import_utils import is_torch_bf16_gpu_available
from trl.trainer.grpo_config import GRPOConfig

from ..arguments import SafetySettings, setting


@dataclass
class CustomGRPOConfig(SafetySettings, GRPOConfig):
    """`GRPOConfig` with the settings of `CustomGRPOTrainer`. It defaults to bf16 only on an accelerator that has it."""

    generate_returns_prompt: bool | None = setting(
        None, "Whether the policy's own generate returns the prompt too. By default: if every row starts with it."
    )
    fast_path: bool = setting(True, "Run each group's prompt once, and score only the completions' tokens.")

    def __post_init__(self) -> None:
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None and (on_cpu or not _has_bf16()):
            self.bf16 = False
        if on_cpu:
            self.dataloader_pin_memory = False
        super().__post_init__()  # type: ignore[no-untyped-call]


def _has_bf16() -> bool:
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(is_torch_bf16_gpu_available())
