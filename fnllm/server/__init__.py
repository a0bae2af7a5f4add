"""The OpenAI-compatible API. Only `app`, `launcher` and `metrics` need the `server` extra."""
