"""A report as HTML: a file of its own, or a notebook's output."""
