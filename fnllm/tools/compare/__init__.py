"""Tells a near tie from a fault in two engines' outputs."""
