"""Parses and validates the options of a search."""
