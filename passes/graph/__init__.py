"""Read and edit FX graphs: ops, example values, weights, aliasing, and the caller's state."""
