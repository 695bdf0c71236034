"""Finds the stored images that match a query image or the files on a card."""
