"""Draws a trace as an HTML page, or exports it for Perfetto."""
