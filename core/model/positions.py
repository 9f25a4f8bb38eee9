"""How many tokens a model can take."""

from torch import nn


def context_length(model: nn.Module, strict: bool = False) -> int | None:
    """The context that the model's config states, or None.

    Args:
        model: Any module.
        strict: Give only a limit that a causal model can't be run past. Rotary positions go on beyond the context,
            where a table of positions ends.
    """
    outer = getattr(model, "config", None)
    config = outer.get_text_config() if outer is not None and hasattr(outer, "get_text_config") else outer
    length = getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length <= 0:
        return None
    if strict and (getattr(config, "rope_parameters", None) or getattr(outer, "is_encoder_decoder", False)):
        return None
    # RoBERTa's family counts positions from after the padding id, and virtual tokens take theirs first.
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    offset = next((t.padding_idx + 1 for t in tables if isinstance(t, nn.Embedding) and t.padding_idx is not None), 0)
    return length - offset - int(getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0) or 0)
