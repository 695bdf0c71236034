"""Decides which of two copies is better, and whether the other holds anything more."""
