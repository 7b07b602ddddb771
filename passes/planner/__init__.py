"""Searches for the fastest schedule under a budget, on plain data."""
