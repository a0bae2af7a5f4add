"""The specs that a model is built from. Each describes its weights, cache, cost and arithmetic."""
