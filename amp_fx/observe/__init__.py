"""Run graphs beside a float32 reference, measure their error, and undo the run's side effects.

`replay` runs traced graphs under other options, `reference` makes such a run a float32 one, `state`
undoes it, and `metrics` defines the error. `trial` and `culprits` attribute that error to nodes.
"""
