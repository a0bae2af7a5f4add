"""The release, which workers compare."""

VERSION = "0.1.0"
