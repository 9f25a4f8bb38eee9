"""Ready-made autoencoders."""
