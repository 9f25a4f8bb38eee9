"""The fast paths, which act on the transformers model and the head inside any module."""
