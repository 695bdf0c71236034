"""Keypoint detection, description and serialization."""
