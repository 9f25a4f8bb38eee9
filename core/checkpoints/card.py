"""What goes to the Hub: a card with the objective and how to load the model, and none of the user's rows."""

import re
from collections.abc import Iterable
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import unwrap_peft_model

# These show the user's rows. Upstream uploads all of `output_dir`, but `Trainer` writes nothing like them there.
_FILES_OF_ROWS = ("samples/*-*.jsonl", "reconstructions-*.png", "scores.png")


def keep_rows_private(folder: Path) -> None:
    """List the files that show evaluation rows in the `.gitignore` of `folder`, which the Hub obeys."""
    file = folder / ".gitignore"
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    # A line such as `!/samples/*-*.jsonl` is the user's choice to publish them.
    named = {line.lstrip("!/") for line in lines}
    if new := [f"/{each}" for each in _FILES_OF_ROWS if each not in named and any(folder.glob(each))]:
        file.write_text("\n".join([*lines, *new, ""]), encoding="utf-8")


def complete_card(
    file: Path, model: nn.Module, trainer_name: str, terms: Iterable[str], repository: str | None
) -> None:
    """Add to the card that upstream has just written."""
    named = ", ".join(f"`{name}`" for name in terms)
    card = file.read_text(encoding="utf-8")
    if not isinstance(module := unwrap_peft_model(model), PreTrainedModel):
        # TRL's example loads the model in a pipeline, which only one of transformers' can be.
        card = re.sub(r"^## Quick start\n.*?(?=^## )", "", card, flags=re.MULTILINE | re.DOTALL)
    folder = f'huggingface_hub.snapshot_download("{repository}")' if repository else '"path/to/this/folder"'
    card += (
        f"\n## Objective\n\nTrained with `{trainer_name}`, through trainersmith."
        + (f" The loss has these terms: {named}." if named else "")
        + f"\n\n## Loading\n\nBuild the `{type(module).__name__}` and the trainer as for training, with any adapter, "
        "prompt encoder and loss. Then load the trained weights into them:\n\n"
        f"```python\ntrainer = {trainer_name}(model, ...)\ntrainer.load_model({folder})\n```\n"
    )
    file.write_text(card, encoding="utf-8")
