"""fnllm inside other frameworks. Only the module that you import loads its framework."""
