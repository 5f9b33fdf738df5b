"""Plot the log-likelihood surface of a standard normal sample, and three paths to its maximum."""

from collections.abc import Sequence

import _shared
import matplotlib.pyplot as plt
import optax
from _shared import parse_count

import jaxml

TRUE_PARAMS = {"mu": 0.0, "sigma": 1.0}
INITIAL_PARAMS = {"mu": -0.8, "sigma": 1.8}
# The second path of a contour plot is orange, as is the one path of the surface plot.
OPTIMISERS = {"SGD": optax.sgd(0.2), "Newton": None, "Adam": optax.adam(0.05)}


def main(argv: Sequence[str] | None = None) -> jaxml.OptimizerComparison:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--n", type=parse_count, default=100, help="the number of draws")
    args = parser.parse_args(argv)

    y = jaxml.gaussian.sample(args.seed, TRUE_PARAMS, args.n)
    comparison = jaxml.compare_optimizers(
        jaxml.gaussian, y, optimizers=OPTIMISERS, init=INITIAL_PARAMS
    )
    newton_fit = comparison.fits["Newton"]
    print(f"{args.n:,} standard normal draws\n{newton_fit}\n\n{comparison}")

    figure = plt.figure(figsize=(11, 4.4), layout="constrained")
    options = {"xlim": (-1, 1), "ylim": (0.5, 2), "truth": TRUE_PARAMS}
    jaxml.plot.contour(comparison, "mu", "sigma", ax=figure.add_subplot(121), **options)
    jaxml.plot.surface(
        newton_fit, "mu", "sigma", ax=figure.add_subplot(122, projection="3d"), **options
    )
    _shared.save_figure(figure, args.out / "gaussian_surface.png")
    return comparison


if __name__ == "__main__":
    main()
