"""Replays a failed call to find where its NaN or Inf was born, and why.

`investigate` turns a `Failure` into a `Report`, whatever tripped: a result, a boundary, a spike or
`error_if`. For bad values it calls `blame`, which is the page to read first: `origin` finds the
birth, and `explain` gives its cause and hint. `what_ifs`, `spike_rows` and `divergence` then run a
`trial` of the whole step with one thing changed.
"""
