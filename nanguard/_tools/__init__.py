"""What stands on the guard: the global switch, bundle replay, prints and audit."""
