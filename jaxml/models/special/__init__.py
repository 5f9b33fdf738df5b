"""Special functions whose first and second derivatives are accurate at ties and in the tails."""
