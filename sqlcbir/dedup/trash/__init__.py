"""Moves, restores and deletes spare files."""
