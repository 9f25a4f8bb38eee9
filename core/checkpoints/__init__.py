"""Atomic saves, verified loads and exact resumes."""
