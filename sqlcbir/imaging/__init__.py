"""Decodes images of any supported format to upright sRGB pixels."""
