"""The prompts, completions and reference that GRPO scores."""
