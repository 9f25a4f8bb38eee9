"""Running metrics, and adapters for `evaluate` and `torchmetrics`. Internal: pass `metrics=` to a trainer."""
