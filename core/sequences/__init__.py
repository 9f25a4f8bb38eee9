"""How the batches of each kind of language model become its inputs, prompts and references."""
