"""`fnllm verify --base_url`: passes against an OpenAI-compatible server."""
