"""Rewrites of the hub, one to a file or folder. Each edits it in place; `bridge.recipes` puts them in order."""
