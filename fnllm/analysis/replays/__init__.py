"""Runs a trace again, and checks that the same comes of it."""
