"""From a model and a batch of tokens to per-token outputs."""
