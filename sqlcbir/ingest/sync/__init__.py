"""Reconciles the stored rows with the files on disk."""
