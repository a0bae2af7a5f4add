"""Workload files, runs of them on an Engine, and their results."""
