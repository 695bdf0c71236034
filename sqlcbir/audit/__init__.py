"""Checks of a data set or a library: bad images, copies, leaks between splits, outliers and wrong labels."""
