"""`Engine`, the class that users call."""
