"""The accelerator's half of a step."""
