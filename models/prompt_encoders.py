"""Ready-made modules from a row's vectors to a language model's embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SettingError


class PromptEncoder(nn.Module):
    """Base of the ready-made encoders. It remembers the constructor's arguments, from which a saved one is rebuilt."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise SettingError(f"{type(self).__name__}'s {name} is {size!r}, but must be a positive integer.")
        self.sizes = sizes
        self.input_size = sizes.get("input_size", sizes["hidden_size"])


class LinearProjector(PromptEncoder):
    """One linear map, applied to each vector (LLaVA, Liu et al. 2023).

    Args:
        input_size: The width of the data's vectors.
        hidden_size: The width of the language model's embeddings.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size=input_size, hidden_size=hidden_size)
        self.projection = nn.Linear(input_size, hidden_size)

    def forward(self, vectors: Tensor) -> Tensor:
        embeds: Tensor = self.projection(vectors)
        return embeds


class MLPProjector(PromptEncoder):
    """Two linear maps around a GELU, applied to each vector (LLaVA-1.5, Liu et al. 2023).

    Args:
        input_size: The width of the data's vectors.
        hidden_size: The width of the language model's embeddings.
        intermediate_size: The width between the two maps. By default `hidden_size`.
    """

    def __init__(self, input_size: int, hidden_size: int, intermediate_size: int | None = None) -> None:
        inner = hidden_size if intermediate_size is None else intermediate_size
        super().__init__(input_size=input_size, hidden_size=hidden_size, intermediate_size=inner)
        self.layers = nn.Sequential(nn.Linear(input_size, inner), nn.GELU(), nn.Linear(inner, hidden_size))

    def forward(self, vectors: Tensor) -> Tensor:
        embeds: Tensor = self.layers(vectors)
        return embeds


class SoftPrompt(PromptEncoder):
    """Learned embeddings, the same for every row (Lester et al. 2021). A row's own vectors, if any, follow them.

    Args:
        num_tokens: How many embeddings to learn.
        hidden_size: The width of the language model's embeddings.
    """

    needs_vectors = False

    def __init__(self, num_tokens: int, hidden_size: int) -> None:
        super().__init__(num_tokens=num_tokens, hidden_size=hidden_size)
        self.embeddings = nn.Parameter(torch.randn(num_tokens, hidden_size) * 0.02)

    @classmethod
    def from_text(cls, text: str, lm: Any, tokenizer: Any) -> SoftPrompt:
        """A soft prompt that starts as `lm`'s embeddings of `text`."""
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if not ids:
            raise SettingError(f"The soft prompt's text {text!r} has no tokens. Give a few words.")
        table = lm.get_input_embeddings()
        with torch.no_grad():
            embeds = table(torch.tensor(ids, device=table.weight.device))
            prompt = cls(*embeds.shape)
            prompt.embeddings.copy_(embeds)
        return prompt

    def forward(self, vectors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        embeds = self.embeddings.expand(len(vectors), -1, -1)
        mask = torch.cat([mask.new_ones(embeds.shape[:2]), mask], dim=1)
        return (torch.cat([embeds, vectors], dim=1) if vectors.shape[1] else embeds), mask


class Resampler(PromptEncoder):
    """Pools any number of vectors into a fixed number, by learned queries (Flamingo, Alayrac et al. 2022).

    The vectors are read as a set. Where their order matters, add positions to them first.

    Args:
        input_size: The width of the data's vectors.
        hidden_size: The width of the language model's embeddings.
        num_tokens: How many embeddings each row becomes.
        num_heads: Attention heads. Must divide `hidden_size`.
    """

    def __init__(self, input_size: int, hidden_size: int, num_tokens: int = 8, num_heads: int = 4) -> None:
        super().__init__(input_size=input_size, hidden_size=hidden_size, num_tokens=num_tokens, num_heads=num_heads)
        if hidden_size % num_heads:
            raise SettingError(f"Resampler's num_heads ({num_heads}) must divide its hidden_size ({hidden_size}).")
        self.projection = nn.Linear(input_size, hidden_size)
        self.queries = nn.Parameter(torch.randn(num_tokens, hidden_size))
        self.attention = nn.MultiheadAttention(hidden_size, num_heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, hidden_size),
        )

    def forward(self, vectors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.projection(vectors)
        queries = self.queries.expand(len(vectors), -1, -1)
        pooled, _ = self.attention(queries, keys, keys, key_padding_mask=~mask.bool(), need_weights=False)
        return pooled + self.mlp(pooled), mask.new_ones(pooled.shape[:2])


READY_MADE: dict[str, type[PromptEncoder]] = {
    cls.__name__: cls for cls in (LinearProjector, MLPProjector, SoftPrompt, Resampler)
}
