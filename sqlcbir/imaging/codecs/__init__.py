"""Decoders, and integrity checks, for individual image formats."""
