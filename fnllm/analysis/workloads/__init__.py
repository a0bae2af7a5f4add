"""Workloads: reading them, running them on an Engine, and what became of their requests."""
