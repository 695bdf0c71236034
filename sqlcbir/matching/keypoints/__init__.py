"""Keypoint retrieval and geometric verification."""
