"""The extension point for per-image data: the registry of extractors, their input, and the built-in ones."""
