"""Runs the code blocks of the docs."""

import re
import sys
import types

import pytest
import torch
import transformers

import amp_fx
from tests.support import EAGER, ROOT

PAGES = ("recipes", "training", "serving", "packages", "debugging")


@pytest.fixture
def options(monkeypatch):
    """What is added to a recipe's own options, so that every CPU gets one plan and runs it soon."""
    added = dict(EAGER)
    compile_ = torch.compile

    def compile_with_options(*args, **kwargs):
        if kwargs.get("backend") == "amp_fx":
            mode = {"mode": kwargs.pop("mode")} if "mode" in kwargs else {}
            kwargs["options"] = added | mode | (kwargs.get("options") or {})
        return compile_(*args, **kwargs)

    def with_options(function):
        return lambda *args, **given: function(*args, **added | given)

    monkeypatch.setattr(torch, "compile", compile_with_options)
    for name in ("compile", "explain", "rewrite"):
        monkeypatch.setattr(amp_fx, name, with_options(getattr(amp_fx, name)))
    return added


@pytest.fixture
def recipe(options, tmp_path, monkeypatch):
    """Runs the block under a heading with the given variables, and returns all its variables."""
    pages = [(ROOT / f"docs/{name}.md").read_text() for name in PAGES]

    def run(heading, **variables):
        (rest,) = [rest for page in pages for rest in page.split(f"\n## {heading}\n")[1:]]
        (code,) = re.findall(r"```py\n(.*?)```", rest.partition("\n## ")[0], re.DOTALL)
        (file := tmp_path / "recipe.py").write_text(code)  # Dynamo and amp_fx read source lines
        monkeypatch.setitem(sys.modules, "recipe", module := types.ModuleType("recipe"))
        (scope := vars(module)).update(
            torch=torch, transformers=transformers, amp_fx=amp_fx, **variables
        )
        exec(compile(code, file, "exec"), scope)
        return scope

    return run
