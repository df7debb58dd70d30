"""A runner for each format, and the child process that they share."""
