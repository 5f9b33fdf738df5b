"""Objectives: the loss as a function of one unconstrained vector, with its derivatives."""
