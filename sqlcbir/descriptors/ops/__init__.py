"""Array operations that several descriptors share."""
