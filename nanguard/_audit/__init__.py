"""What every operation of a step does with its dtype's range, and with its digits.

The `meter` runs the step once and takes `readings`, which `lines` groups by their `places`. `ports`
knows which operations would be narrow in half precision. `accuracy` holds the results against the
step in wider floats. It finds the lines at fault by running the step in `mixed` widths, or for a
large program by an estimate from `shadows`. A `result.Audit` has all of that.
"""
