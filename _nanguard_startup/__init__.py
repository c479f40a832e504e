"""The parts of nanguard that load in every process, and so must import neither it nor JAX."""
