"""A file for each family of checkpoints. The registry imports them all."""
