"""The global switch, which guards a program that never calls `watch`.

`patching` replaces `jax.jit`, and `transforms` its kin. `setup` says which functions are wanted,
and `owners` whose code has made one. Each then gets a `guard`, with `inferred_options`; a
library's own helper is only screened for `library_nans`.
"""
