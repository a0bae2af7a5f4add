"""The OpenAI-compatible API. Only `options` may be imported without the `server` extra."""
