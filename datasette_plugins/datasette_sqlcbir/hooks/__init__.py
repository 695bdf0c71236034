"""Implementations of Datasette's plugin hooks."""
