"""Fit the batches of `batches_jaxml.py` by Newton's method, with no line search or diagnosis.

This is `peers.fit_batched_newton`, without the imports that a NumPy script would not pay for.
"""

import numpy as np
from batches import iter_batches

for X, y in iter_batches():
    design = np.concatenate([np.ones_like(X[..., :1]), X], axis=-1)
    coef = np.zeros_like(design[:, 0])
    for _ in range(25):
        p = 1 / (1 + np.exp(-(design @ coef[..., None])[..., 0]))
        information = (design * (p * (1 - p))[..., None]).mT @ design
        step = np.linalg.solve(information, design.mT @ (y - p)[..., None])[..., 0]
        coef += step
        if abs(step).max() < 1e-5:
            break
    se = np.linalg.inv(information).diagonal(0, 1, 2) ** 0.5
    print(coef[:, 1:].mean(0), se[:, 1:].mean(0))
