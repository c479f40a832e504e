"""Runs a `Program` outside any trace, for whoever wants to watch it. It knows nothing of NaN.

Compiling is the cost. So the `executor` runs most operations one by one, with `kernels` that equal
operations share, or with numpy's `shortcuts`, and compiles only the loops that are long. `retype`
runs an operation in other arithmetic, `reference` traces a step for other dtypes, and `bounded`
runs one on inputs that may keep a loop going. All of it stops when the `budget` of time is spent.
"""
