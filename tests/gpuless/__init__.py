"""Inductor's code for an H100, generated and run with no GPU.

The patches here are process-wide and use private APIs, so tests apply them in a subprocess.
"""
