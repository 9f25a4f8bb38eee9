"""What we add to a model card: the objective, and how to load the model."""

import re
from collections.abc import Iterable
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import unwrap_peft_model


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
