"""Scores for queries by color and by sketch."""
