"""Checks exactness, on this machine or against a server."""
