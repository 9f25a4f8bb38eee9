"""Where an exception came from, for those that PyTorch gives no type of their own."""

import traceback


def raised_in(error: BaseException, module: str) -> bool:
    """Whether `error` was raised in the module of this name, or passed through it."""
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_tb(error.__traceback__))
