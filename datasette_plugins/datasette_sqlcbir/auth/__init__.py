"""Permissions, visibility and ownership."""
