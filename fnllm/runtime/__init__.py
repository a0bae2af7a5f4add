"""Compiles the scheduler's and the model's functions, and owns their state."""
