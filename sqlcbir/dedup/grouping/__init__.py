"""Groups the copies, edits and shots in a collection."""
