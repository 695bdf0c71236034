"""One ranker for each search method."""
