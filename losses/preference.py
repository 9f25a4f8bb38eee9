"""Learning from pairs of completions, one of them preferred."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..errors import DataError, SettingError
from .base import Batch, Loss
from .language import row_weights
from .term import Term


@dataclass(eq=False)
class DPO(Loss):
    """−log σ(β · (log-ratio of the chosen − log-ratio of the rejected)), for each pair (Rafailov et al., 2023).

    Args:
        reference: The model that the log-ratios are taken against, usually a copy of the one to train. It runs without
            dropout on the batch's device, and gets no gradient.
        beta: How strongly the model is held to the reference.
    """

    reference: nn.Module
    beta: float = 0.1

    def __post_init__(self) -> None:
        if not self.beta > 0:
            raise SettingError(f"DPO's beta is {self.beta}, but must be positive.")

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        if not hasattr(outputs, "rejected"):
            raise DataError(
                "DPO needs CausalLMTrainer, and rows with 'chosen' and 'rejected' that have no 'completion', "
                f"'messages', 'text' or 'input_ids'. The batch has {', '.join(map(repr, batch))}."
            )
        if not hasattr(self.reference, "hf_device_map"):
            self.reference.to(batch["labels"].device)
        reference = outputs.under(self.reference)
        chosen = (outputs.chosen.log_probs - reference.chosen.log_probs).sum(dim=1)
        rejected = (outputs.rejected.log_probs - reference.rejected.log_probs).sum(dim=1)
        return {"dpo": Term(-F.logsigmoid(self.beta * (chosen - rejected)), per=row_weights)}
