"""Similarity and distance functions: the only package that computes scores from features."""
