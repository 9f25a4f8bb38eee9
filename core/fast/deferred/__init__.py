"""Tensors that hold less than they stand for: no padding, and no logits until they are read.

`tensor` is what the user's code sees. `rules` says what each operation does to its `per_token` rows. `history` records
those operations, and runs them plainly if a tensor is needed in a way that no rule covers.
"""
