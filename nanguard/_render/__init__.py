"""A report as text, as strict JSON, and as an HTML page."""
