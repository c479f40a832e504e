"""Says why an operation failed, once the search has found it.

`lineage` walks backwards from one element, and `evidence` keeps what such walks show. `refiners`
move the origin further back where a wrapped integer or a NaN's decision is to blame. `causes` then
names the cause, and `hints` puts it in words, each of which rests on one of the `facts`.
"""
