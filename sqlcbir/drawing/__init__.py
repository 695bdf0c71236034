"""Renders contact sheets, figures and the demo's sample images."""
