"""Tool calls: their definitions, the grammars that force them, and their parsers."""
