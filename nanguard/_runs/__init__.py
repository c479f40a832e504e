"""What nanguard remembers of a training run, and the way back to an earlier state of it.

A *run* is a chain of calls, each of whose state descends from what the last one returned. One
function can serve several at once. `tracking` finds the `lineage` that a call belongs to, and
`registry` gives it that chain's `Run`: its `series` of scalars, its `spikes` baseline, its
`snapshots` and its count of skips. After a failure, `divergence` runs the state beside those
snapshots to see if it has got worse, and `recovery` hands back the state that the policy asks for.
"""
