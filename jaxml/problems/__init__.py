"""A likelihood bound to its data, and the ways to run the solver loop on it.

Begin with `problem.py`, the interface, and `solving.py`, which chooses between the host loop and
the compiled loop.
"""
