"""The user's module: its parts, whose code it runs, and how to call it."""
