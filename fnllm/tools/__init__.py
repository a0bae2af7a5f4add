"""Tools that examine an engine or its runs."""
