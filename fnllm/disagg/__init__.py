"""Disaggregated prefill: workers that compute prompts, and the transfer of their KV."""
