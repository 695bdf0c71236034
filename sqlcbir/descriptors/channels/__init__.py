"""The built-in channels of the default method, and their registry."""
