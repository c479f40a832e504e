"""Finds where a bad element was born, by running the step again.

Each NaN or Inf carries one of the `tags`, which names its birth. The `rules` say how a primitive
passes tags on, and `suspects` finds that out by experiment where there is no rule. The `tagger`
applies them under a trace, and `op_by_op` outside one. A `search` runs `passes` until one element
is left, its `birth`; `skimming` and `inner_loops` spare them most of a loop. `recall` gets back the
values around that element. `locate` runs all this, and holds the answer against the compiled step,
with `fusion`.
"""
