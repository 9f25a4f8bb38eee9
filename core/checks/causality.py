"""A model that can see the tokens that it is to predict."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import ModelError
from ...losses.term import IGNORE_INDEX
from ..forward import forward_arguments
from ..modes import probing
from ..sampling.tokens import is_full_precision
from ..scoring.outputs import read_logits
from ..upstream.engine import unwrap

_MOST_TOKENS = 256


def check_causal(model: nn.Module, inputs: Mapping[str, Any], labels: Tensor) -> None:
    """Raise `ModelError` if changing a label's own token changes the prediction of that label.

    The model runs twice, on one row up to its first label. A prompt that is read in both directions is no fault.
    """
    model = unwrap(model)
    name = next(name for name in ("decoder_input_ids", "inputs_embeds", "input_ids") if inputs.get(name) is not None)
    tokens, is_decoder = inputs[name], name == "decoder_input_ids"
    if is_decoder:
        targets = F.pad(labels[:, :-1], (1, 0), value=IGNORE_INDEX)
    else:
        targets = F.pad(labels, (tokens.shape[1] - labels.shape[1], 0), value=IGNORE_INDEX)
    if targets.shape != tokens.shape[:2]:
        return
    shown = targets != IGNORE_INDEX if name == "inputs_embeds" else targets == tokens
    # The model runs even if no label is shown, because a sharded one needs the same calls on every process.
    row, place = divmod(int(shown.flatten().byte().argmax()), shown.shape[1])
    mask = None if is_decoder else inputs.get("attention_mask")
    before = mask[row, :place].nonzero()[:, 0].tolist() if mask is not None and mask.ndim == 2 else range(place)
    columns = [*(before[-_MOST_TOKENS:] or [place]), place]

    arguments: dict[str, Any] = {}
    for key, value in forward_arguments(model, inputs).items():
        if isinstance(value, Tensor) and value.ndim:
            is_per_token = value.shape[:2] == targets.shape and (key.startswith("decoder_") or not is_decoder)
            if value.ndim > 2 and key != name and not is_decoder:
                return  # Images and masks of their own can't be cut to match the tokens.
            value = value[row : row + 1, columns] if is_per_token else value[row : row + 1]
        arguments[key] = value[row : row + 1] if isinstance(value, list) else value
    arguments.pop("encoder_outputs", None)
    changed = arguments[name].clone()
    changed[0, -1] = -changed[0, -1] if changed.is_floating_point() else (changed[0, -1] - 1).abs()

    def predicted(row: Tensor) -> Tensor:
        with probing(model, tokens.device):
            return read_logits(model(**arguments | {name: row}))[0, -2].float()

    try:
        first, second = (predicted(each) for each in (arguments[name], changed))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return  # The model takes only whole rows, or has a fault that the real batch will show.
    # A mixture of experts rounds differently when another token joins an expert.
    tolerance = 3e-5 if is_full_precision(model, tokens.device) else 0.1
    finite = first.isfinite() & second.isfinite()
    if shown.any() and (first - second)[finite].abs().mean() > tolerance * first[finite].std() + 1e-7:
        raise ModelError(
            f"{type(model).__name__} can see the tokens that it is to predict, so it would learn to copy them. Its "
            "attention must be causal: give it a causal mask, or set is_decoder=True in its config. For a masked "
            "language model, use LossTrainer. If this is intended, set run_checks=False."
        )
