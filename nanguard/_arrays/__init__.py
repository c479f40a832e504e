"""Pytree leaves: their names, their statistics, and the screen over them."""
