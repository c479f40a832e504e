"""The global switch, which guards a program that never calls `watch`."""
