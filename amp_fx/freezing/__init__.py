"""``freeze=True``: the graphs of a model share one cast, quantized or packed copy of each weight.

`graphs` makes those copies inputs of a graph, and `store` holds them for as long as their weights
live. Inductor's own freezing, which puts a copy into each graph, is not used.
"""
