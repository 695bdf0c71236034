"""Measurements on the pixels of two aligned images."""
