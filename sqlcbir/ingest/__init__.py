"""Ingestion: converts image files and linked table columns to database rows."""
