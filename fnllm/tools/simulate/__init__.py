"""Runs the real scheduler on a cost model, with no weights."""
