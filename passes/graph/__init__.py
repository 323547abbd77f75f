"""Reading FX graphs: ops, example values, module names, autocast scopes and aliasing."""
