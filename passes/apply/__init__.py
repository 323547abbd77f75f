"""Carry a plan out: casts, strides, masks and autocast switches. Nothing is decided here."""
