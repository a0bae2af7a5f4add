"""Replicas of an engine on Ray. Only `options.py` is imported without them."""
