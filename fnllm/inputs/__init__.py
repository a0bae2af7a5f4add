"""From users' prompts, conversations and adapter names to token ids and weights."""
