"""Looks up frames in videos, and compares whole videos."""
