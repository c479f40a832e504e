"""`watch`: runs a step behind the screen, and acts when it trips.

`api` checks the options, and `wrapper` stands in for the function. Each call goes to its `guard`,
which dispatches it in a `turn`. `settling` reads the call's screen, at once or from the `backlog`,
and gets the state to go on from. `policy` then has the failure diagnosed, logs it and raises.
"""
