"""Column names: the ones that the trainers look for are found however they are capitalised or spaced."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...errors import DataError, SettingError
from .options import ReadOptions

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?", "#DIV/0!", "#VALUE!", "#REF!")
TEXT_COLUMNS = frozenset({"text", "text_pair", "prompt", "completion", "file_name"})
KNOWN_COLUMNS = TEXT_COLUMNS | {
    *("id", "label", "labels", "image", "features", "messages", "input_ids", "attention_mask"),
    *("prompt_embeds", "sample_weight", "token_weights"),
}


def column_name(written: str) -> str:
    """`" Sample Weight"` is `sample_weight`. A name of the user's own only loses the spaces around it."""
    name = written.strip()
    usual = re.sub(r"[\s-]+", "_", name.lower())
    return usual if usual in KNOWN_COLUMNS else name


def column_names(written: Sequence[str], path: Path) -> list[str]:
    """Distinct names for a header's cells. An empty cell is named after its position."""
    names = [column_name(name) or f"column_{position}" for position, name in enumerate(written, 1)]
    counts = Counter(names)
    # `Text` beside `text` are two columns.
    names = [name if counts[name] == 1 else cell.strip() for name, cell in zip(names, written, strict=True)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]!r}. Rename one, or set `column_names`.")
    return names


def asked_types(names: list[str], path: Path, options: ReadOptions) -> dict[str, str | None]:
    """The type that each column must have, or None where its cells decide."""
    if unknown := [name for name in options.column_types if name not in names and name not in options.readings]:
        raise SettingError(f"`column_types` names {unknown[0]!r}, but the columns of {path} are {names}.")
    texts = TEXT_COLUMNS | {name for name, reading in options.readings.items() if reading == "text"}
    return {name: options.column_types.get(name, "text" if name in texts else None) for name in names}
