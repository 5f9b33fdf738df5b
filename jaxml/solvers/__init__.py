"""Minimisation of the loss: one loop with its stopping criteria, and step rules that propose steps.

To add a step rule, define a `loop.StepRule`, as `ellipsoid.py` does, and pass it to
`problems.solving.run_solver`.

- Its `update` receives the gradient and position of the best iterate so far, and returns the step
  from that position. It is called after a rejected step too. Its keyword arguments are `best`,
  `trial`, `is_accepted` and `context`.
- It must run both under a JAX trace and on NumPy arrays. Those may have a leading axis of members,
  and then each leaf of its state must have one too. `runtime.arrays.get_namespace` and
  `control_flow.py` support both cases.
- Only a step rule with `uses_hessian` can stop on a tolerance, certify its result or return a
  covariance factor. Any other runs until it stalls, so follow it with `NEWTON_STEP_RULE`.

A user's `optimizer=` runs in `optax_steps.py`, not in this loop.
"""
