"""Learning from a teacher's whole distribution."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..errors import ModelError, SettingError
from .base import Batch, Loss
from .language import token_weights
from .term import Term

_MOST_PADDING = 1024


@dataclass(eq=False)
class Distillation(Loss):
    """A divergence between the teacher's and the model's next-token distributions, times temperature².

    Both heads run chunk by chunk. The teacher is put in eval mode on the batch's device, and gets no gradient.

    Args:
        teacher: A language model with the same vocabulary, which may be padded to a larger multiple of 8.
        divergence: `"forward_kl"` is KL(teacher ‖ model) (Hinton et al., 2015), `"reverse_kl"` is
            KL(model ‖ teacher) (Gu et al., 2024), and `"jsd"` is the Jensen-Shannon divergence.
        temperature: What both models' logits are divided by.
        beta: The teacher's share of the mixture in the Jensen-Shannon divergence (Agarwal et al., 2024).
    """

    teacher: nn.Module
    _: KW_ONLY
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    temperature: float = 1.0
    beta: float = 0.5

    def __post_init__(self) -> None:
        if self.divergence not in ("forward_kl", "reverse_kl", "jsd"):
            raise SettingError(f"divergence is {self.divergence!r}, but must be 'forward_kl', 'reverse_kl' or 'jsd'.")
        if not (0 < self.beta < 1 and self.temperature > 0):
            raise SettingError("Distillation needs a beta strictly between 0 and 1, and a positive temperature.")

    def __call__(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        if not hasattr(self.teacher, "hf_device_map"):
            self.teacher.to(batch["labels"].device)
        values = outputs.map_logits(self._divergence, outputs.under(self.teacher.eval()))
        return {"distillation": Term(self.temperature**2 * values, per=token_weights)}

    def _divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        size, teachers = student_logits.shape[-1], teacher_logits.shape[-1]
        if 0 < teachers - size <= _MOST_PADDING and not teachers % 8:
            teacher_logits = teacher_logits[..., :size]
        if student_logits.shape != teacher_logits.shape:
            raise ModelError(
                f"The teacher has a vocabulary of {teacher_logits.shape[-1]} and the model one of "
                f"{student_logits.shape[-1]}. They must share a tokenizer: see resize_token_embeddings."
            )
        student = (student_logits / self.temperature).log_softmax(-1)
        teacher = (teacher_logits.detach() / self.temperature).log_softmax(-1)
        if self.divergence == "forward_kl":
            return _kl(teacher, student)
        if self.divergence == "reverse_kl":
            return _kl(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)
