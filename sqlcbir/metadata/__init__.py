"""EXIF, IPTC, XMP and sidecars, and the inventory of a file's contents."""
