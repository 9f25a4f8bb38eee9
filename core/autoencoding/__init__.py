"""From a model and its inputs to reconstructions, latents and pictures."""
