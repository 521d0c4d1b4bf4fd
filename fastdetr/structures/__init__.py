"""The containers that models, ops and losses pass to each other."""
