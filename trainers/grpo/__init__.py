"""GRPO on any module and on embedding prompts."""
