"""Decides which file of a group is the keeper, and which are spare."""
