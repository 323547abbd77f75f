"""Apply a plan: casts, strides, masks and autocast switches. Nothing is decided here."""
