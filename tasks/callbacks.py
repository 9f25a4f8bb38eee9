"""The callbacks that a task adds to its trainer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback


class EvaluationOnly(TrainerCallback):
    """Passes on the events of an evaluation, alone or during training, and no others."""

    def __init__(self, callbacks: list[TrainerCallback]) -> None:
        self.callbacks = callbacks

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._send("on_prediction_step", *args, **kwargs)

    def on_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._send("on_evaluate", *args, **kwargs)

    def on_log(self, *args: Any, **kwargs: Any) -> Any:
        is_evaluation = any(key.startswith("eval_") for key in kwargs["logs"])
        return self._send("on_log", *args, **kwargs) if is_evaluation else None

    def _send(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        for callback in self.callbacks:
            control = getattr(callback, event)(args, state, control, **kwargs) or control
        return control


class OnSave(TrainerCallback):
    """Calls `write` on each new checkpoint's folder."""

    def __init__(self, write: Callable[[Path], None]) -> None:
        self.write = write

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and (folder := Path(args.output_dir, f"checkpoint-{state.global_step}")).is_dir():
            self.write(folder)
