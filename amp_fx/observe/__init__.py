"""Run a model and leave no trace: saved state, records of compiles, probes and metrics."""
