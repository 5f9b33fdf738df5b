"""Fits with an `l1` penalty, which is not differentiable at zero and so needs its own solver.

Start reading at `members.py`, which handles the dispersion and divergent parameters. It calls the
proximal Newton solver in `proximal.py`, which minimises the loss of `penalised_loss.py` in the
coordinates of `coordinates.py`.
"""
