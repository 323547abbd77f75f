"""The search for the fastest policy within an error budget."""
