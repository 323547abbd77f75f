"""Reports: what was decided for each node, and why."""
