"""Column names: the ones that the trainers look for are found however they are capitalised or spaced."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import DataError, SettingError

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
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise DataError(f"{path} has two columns named {repeated[0]!r}. Rename one, or set `column_names`.")
    return names


def check_typed_columns(typed: Iterable[str], names: Sequence[str], path: Path) -> None:
    for name in typed:
        if name not in names:
            raise SettingError(f"`column_types` names {name!r}, but the columns of {path} are {list(names)}.")
