"""Versions of ops that are tuned for a CPU, where that saves a real share of a step."""
