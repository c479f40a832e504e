"""The ways to run a watched function. Each gives a `Call`; none knows a policy or a diagnosis."""
