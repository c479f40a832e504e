"""Checks inside a compiled program, their host end, and the failures that wait there."""
