"""From a `Problem` to a `Solution`: choose starts, run a solver, diagnose, and restart.

Begin with `maximise.py`. `docs/architecture.md` defines the terms that the engine uses.
"""
