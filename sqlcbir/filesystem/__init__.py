"""Directory walking, globs, stored paths and guarded reads."""
