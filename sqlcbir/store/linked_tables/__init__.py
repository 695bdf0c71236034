"""Links between images and the rows of a user's tables."""
