"""From memory readings and a model's shape to the sizes of the KV cache."""
