"""The order, directories and view models of the gallery."""
