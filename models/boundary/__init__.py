"""The one way to intercept a user's module, and the one way to probe it.

It lies below `core` because a `PromptedLM` needs both without a trainer.
"""
