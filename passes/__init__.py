"""The steps of the rewrite, one a file. `pipeline` runs them in order."""
