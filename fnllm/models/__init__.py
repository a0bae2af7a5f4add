"""Models as data, the one forward pass, and reading checkpoints."""
