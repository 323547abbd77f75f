"""The rewrite. `pipeline` lists its steps in order."""
