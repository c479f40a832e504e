"""From healthy arguments to the nearest ones that give NaN or Inf.

Each leaf of the `example` has a `domain`. `hazards` lists where the program's operations have a
pole, an edge or an overflow. A compiled `probe` tells for any arguments whether they fail, at which
of those, and how near they come to the others. `trials` runs it in batches, and keeps the smallest
failure of each kind. The arguments come from the `edits` that real data makes, and from a `descent`
towards each hazard. `shrinking` moves a failure back towards the example, and `changes` says in
words what is left.
"""
