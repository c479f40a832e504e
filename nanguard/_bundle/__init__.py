"""Crash bundles: the file, the arrays and trees inside it, and the exported step."""
