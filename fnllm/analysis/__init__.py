"""Judgements of what the engine, or another one, has produced."""
