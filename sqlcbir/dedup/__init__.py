"""Deduplication: finds copies of an image (`lookup`, `duplicates`), and decides which files are spare."""
