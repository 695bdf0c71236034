"""Adds per-image data to rows that are already stored."""
