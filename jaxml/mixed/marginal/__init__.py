"""The marginal likelihood of a model with random effects, as an `Objective`.

The integration variables are standard normals, which a scale matrix maps to the effects, so the
integrand is regular at a variance of zero. JAX differentiates single rows, up to fourth order. Sums
over groups and the linear algebra use NumPy, so no compiled code depends on the size of the data.

Rows, or the levels of a factor, are the last axis of every array in this package. A row has one
*slot* for each effect that it reads (`space.py`), and its loss is a function of a few *inputs*
(`kernels.py`). H is the information matrix of the integration variables (`information.py`).
"""
