"""Rewrites of the hub, one to a file or folder. Each edits it in place; `bridge.pipelines` puts them in order."""
