"""The release, which workers compare."""

VERSION = "0.2.0"
