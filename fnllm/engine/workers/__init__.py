"""Disaggregation: prefill workers compute prompts, and decode workers fetch their pages."""
