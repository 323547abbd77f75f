"""Canonicalize a graph for planning: inline composite ops, and fuse manual attention into SDPA."""
