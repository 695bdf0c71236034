"""Translates a URL into a search."""
