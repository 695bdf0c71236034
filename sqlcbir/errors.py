"""The exception hierarchy. Each message names the invalid value and, if possible, how to correct it."""


class CbirError(Exception):
    """Base class of every error that invalid input or an invalid database causes."""


class ImageError(CbirError):
    """An image is missing, damaged, too large or of an unsupported type."""


class FeaturesError(CbirError):
    """A value is not a valid features blob of this format version, or lacks a requested channel."""


class OptionError(CbirError, ValueError):
    """A weight, colour, crop, filter or other option is invalid."""


class DatabaseError(CbirError):
    """A database is missing, is not a collection, has a newer format, or cannot be read or written."""


class ModelError(CbirError):
    """A model is not installed, cannot be found or read, or differs from the model that a database uses."""
