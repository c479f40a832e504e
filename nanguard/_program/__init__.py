"""A jaxpr with its calls inlined, and the interpreter that boundaries, replay and audit share."""
