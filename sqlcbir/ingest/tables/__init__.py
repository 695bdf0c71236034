"""Ingests the images in a user's table."""
