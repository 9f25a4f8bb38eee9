"""Suggestions for a name that isn't known."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from ..errors import SettingError


def suggestion(name: object, known: Collection[str]) -> str:
    """A sentence with the nearest known name, and all of them if they are few."""
    by_lower = {each.lower(): each for each in known}
    nearest = get_close_matches(str(name).lower(), by_lower, n=1)
    sentences = [f"Did you mean {by_lower[nearest[0]]!r}?"] if nearest else []
    if 0 < len(known) <= 25:
        sentences.append(f"The known ones are {', '.join(known)}.")
    return " ".join(sentences)


def require_known(keys: Iterable[object], known: Collection[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            raise SettingError(f"{key!r} isn't a setting of {owner}. {suggestion(key, known)}".strip())
