"""Passes that choose the order of each tensor's axes."""
