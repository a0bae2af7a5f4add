"""Masks of the tokens that a grammar or a list of bad words allows."""
