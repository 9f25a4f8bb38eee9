"""Tensors that are computed only at the positions that are read: hidden states without their padding, and logits."""
