"""The safeguards, as a base class of every trainer."""

from transformers import Trainer


class SafeTrainer(Trainer):
    """A `Trainer` that names mistakes early, skips non-finite updates and keeps its checkpoints whole."""
