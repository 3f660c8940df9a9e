"""Candidates side by side: their ranking, and the compute that each needs for the same loss."""
