"""The cached groups of the duplicates review, and the background jobs of the review, the audit and the trash."""
