import pytest

from amp_fx import compat, regional


class AotEager:
    """Stands in for Inductor. It traces as Inductor does, and asserts its inputs' strides too."""

    def __init__(self, mode, settings):
        self.config = dict(settings)

    def __call__(self, gm, inputs):
        compiled = compat.lookup_backend("aot_eager")(gm, inputs)
        fixed = {
            at: each.stride()
            for at, each in enumerate(inputs)
            if hasattr(each, "fake_mode") and all(type(n) is int for n in each.stride())
        }

        def run(*args):
            for at, strides in fixed.items():
                steps = zip(args[at].shape, args[at].stride(), strides, strict=True)
                assert all(size == 1 or got == want for size, got, want in steps)
            return compiled(*args)

        return run


@pytest.fixture
def no_codegen(monkeypatch):
    monkeypatch.setattr(compat, "inductor_backend", AotEager)


@pytest.fixture
def splits(monkeypatch):
    """For each graph, how many pieces run each compiled region, or None if it is compiled whole."""
    found, split = [], regional.split
    monkeypatch.setattr(regional.program, "FEWEST_SAVED", 1)  # so that few small blocks will do
    monkeypatch.setattr(regional.cuts, "FEWEST_NODES", 1)

    def recorded(*args):
        program = split(*args)
        found.append(program and [len(region.users) for region in program.regions])
        return program

    monkeypatch.setattr(regional, "split", recorded)
    return found
