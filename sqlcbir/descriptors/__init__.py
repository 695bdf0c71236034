"""Feature extraction from pixels, and the binary formats in which features are stored."""
