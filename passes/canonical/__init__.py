"""Bring a graph to the form that is planned: composites opened, written-out attention as one op."""
