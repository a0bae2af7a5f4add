"""The Engine's options, and the static configuration of a step."""
