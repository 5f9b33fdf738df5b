"""Find the number of coin flips that estimates the probability of heads to within a margin."""

from collections.abc import Sequence

import _shared
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _shared import parse_count

import jaxml


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--p", type=float, default=0.6, help="the true chance of heads")
    parser.add_argument("--margin", type=float, default=0.05, help="the error to stay within")
    parser.add_argument(
        "--flips", type=parse_count, nargs="+", default=[5, 50], help="numbers to try"
    )
    parser.add_argument("--reps", type=parse_count, default=100_000, help="replicates")
    args = parser.parse_args(argv)

    true_params = {"p": args.p}
    required_count = int(jaxml.sample_size(jaxml.bernoulli, true_params, margin=args.margin)["p"])
    flip_counts = sorted({*args.flips, required_count})
    study = jaxml.study(jaxml.bernoulli, true_params, n=flip_counts, reps=args.reps, seed=args.seed)
    # The tolerance of 1e-9 includes an estimate exactly at the margin despite rounding error.
    within_margin_mask = np.abs(study.estimates["p"] - args.p) <= args.margin + 1e-9
    table = study.table()[["n", "bias", "variance", "cramer_rao"]]
    table["within margin"] = within_margin_mask.mean(1)
    _shared.print_table(f"The share of heads, over {args.reps:,} replicates at p = {args.p}", table)
    print(
        f"\nTo be within {args.margin} of p 95% of the time takes about {required_count:,} flips."
    )

    figure = plt.figure(figsize=(3.2 * len(flip_counts), 3), layout="constrained")
    axes = figure.subplots(1, len(flip_counts), squeeze=False)[0]
    for ax, flip_count in zip(axes, flip_counts, strict=True):
        jaxml.plot.sampling_distribution(study, "p", n=flip_count, ax=ax)
        ax.set_xlim(-0.05, 1.05)
    _shared.save_figure(figure, args.out / "how_many_flips.png")
    return table


if __name__ == "__main__":
    main()
