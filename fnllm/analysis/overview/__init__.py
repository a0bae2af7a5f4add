"""A trace for the eye: one HTML page, and events for Perfetto."""
