"""`compile`: a whole model of transformers, PEFT or diffusers, set up in place with one call.

None of those libraries is imported unless the model comes from it.
"""

from amp_fx.library.installing import compile, uncompile

__all__ = ["compile", "uncompile"]
