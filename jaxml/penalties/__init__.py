"""Terms subtracted from the summed log-likelihood. Each is a `base.Penalty`."""
