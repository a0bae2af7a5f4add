"""The real scheduler and cache, with a cost model in place of the network."""
