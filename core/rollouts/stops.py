"""Completions that a stop string ended, which are finished although they have no EOS."""

from typing import Any

import torch
from transformers import StopStringCriteria

STOPPED = -1
"""No token's id. Among TRL's EOS ids, it stands for a stop string."""


class _LastBeforeStop(int):
    """TRL takes a completion for truncated unless its last token is among the EOS ids. This also equals `STOPPED`."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (int(self), STOPPED)


def with_stops_marked(
    prompts: list[list[int]], completions: list[list[int]], tokenizer: Any, stop_strings: str | list[str]
) -> list[list[int]]:
    """The same ids. They are judged by their text, so it doesn't matter who generated them."""
    stops = StopStringCriteria(tokenizer, stop_strings)
    return [
        [*ids[:-1], _LastBeforeStop(ids[-1])] if stops(torch.tensor([prompt + ids]), None) else ids
        for prompt, ids in zip(prompts, completions, strict=True)
    ]
