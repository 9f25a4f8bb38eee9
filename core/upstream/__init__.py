"""The only place that names private API of transformers, TRL, accelerate, PEFT or torch."""
