"""Choosing lam, and a prior's other settings, by held-out loss."""
