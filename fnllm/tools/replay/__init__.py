"""Runs a trace again, and finds the first difference."""
