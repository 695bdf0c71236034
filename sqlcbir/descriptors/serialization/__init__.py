"""The binary format of the features blob."""
