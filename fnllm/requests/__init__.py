"""The host's record of each request: its sequences, their text and their timeline."""
