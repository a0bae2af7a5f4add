"""The arena, the pools that share it, and the prefix index."""
