"""Decodes images and extracts their data in worker processes."""
