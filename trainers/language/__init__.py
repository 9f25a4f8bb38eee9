"""What the language-model trainers share: scoring tokens and generating them."""
