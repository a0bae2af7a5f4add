"""Which rows run, on which pages, and why. Pure functions of integers."""
