"""What each task means: its trainer, how its model is loaded, what its rows are, and what it predicts."""
