"""Errors and warnings that name a mistake in the model, the data, the launch or the gradient."""
