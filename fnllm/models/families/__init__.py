"""From a Hugging Face config to a `Model`."""
