"""From a diagnosis to an edit of the user's source that has been run.

The `catalogue` lists the rules, each a `rule.Rule` with its formulas and examples. A rule asks its
questions of a `fault.Fault`, and matches its formulas against `terms`. For a hint those come from
the program's operations. For a fix, `reading` makes them from the user's `files`, and `editing`
writes the new ones back. `search` then has `running` trace the edited text, and `judging` compare
its results with the unedited step's. `caveats` reads the source for what that one call cannot show.
"""
