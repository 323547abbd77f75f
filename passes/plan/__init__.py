"""Decide the precision of every node. A graph goes in, and a `Plan` comes out."""

from amp_fx.passes.plan.decisions import Decision, Plan

__all__ = ["Decision", "Plan"]
