"""Diagnosis: the status of a fit whose solver stopped without certifying a strict maximum.

A small gradient does not prove a maximum. The estimate may be diverging (separation, a variance
that tends to 0), or lie on a set of equally good points (aliased columns). Conversely, a true
maximum has a non-zero gradient at a nonsmooth point or on the boundary of the support. This package
distinguishes these cases. It runs on the host, for all uncertified members at once, and uses the
`Problem` only to evaluate the loss and to run the solver.

Start reading at `diagnose.py`, which calls the other modules:

| Module | Job |
|---|---|
| `vertices` | Piecewise linear losses, such as quantile regression |
| `saturation`, `cone`, `simplex` | Separation and aliasing in a regression, from its design |
| `common_limits` | A quick verification of those, and of one parameter at its bound |
| `duplicates` | Identical members, which share one diagnosis |
| `rules` | The loop that applies the next four methods |
| `stationary_points` | Strict maxima, null directions and divergent directions |
| `unstable_coordinates`, `aliasing`, `dependent_limits` | Steps of `stationary_points` |
| `support_boundary` | Maxima next to a region of zero likelihood |
| `nonsmooth_points` | Other maxima at which the loss is not differentiable |
| `link_limits` | Divergence that ends in rounding error |
| `light_rows` | Divergence that only rows of very small weight contradict |
| `optimiser_report` | Why a user's optimiser did not converge |
| `information`, `probes`, `refit`, `rule_result` | Measurements and types that the rules share |

Terms used throughout:

- The *loss* is the negative log-likelihood plus any penalty. A *position* is the flat vector of
  unconstrained parameters, and a *coordinate* is one of its `size` entries.
- `member_indices` number the data sets of the `Problem`. The other arguments have one entry for
  each of these on their first axis, so `position` and `fixed_mask` are (members, size).
  `point_indices`, and other local index arrays, select from that axis.
- A *link-scale* coordinate is the log or logit of a constrained parameter
  (`Layout.link_scale_mask`). It has a natural unit, which other coordinates lack.
- The *displacement* of a coordinate is its position minus its initial position.
- The *width* of a coordinate is how far it can move alone before the loss increases by 1/2. It
  takes the role of a standard error where the Hessian is unusable.
- The *Newton decrement* is the squared length of the Newton step, in standard errors.
- A coordinate is *unstable* if its curvature changes over a tiny fraction of a standard error.
- The loss is constant along a *null direction*, and decreases towards its infimum at infinity along
  a *divergent direction*.
"""
