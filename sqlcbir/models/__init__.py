"""Pretrained models, each of which computes an optional channel."""
