"""Similarity search: validates a query, ranks the stored images and returns the matches."""
