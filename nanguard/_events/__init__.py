"""Structured events, and their way to logs and sinks."""
