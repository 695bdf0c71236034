"""Conversion to 8-bit sRGB."""
