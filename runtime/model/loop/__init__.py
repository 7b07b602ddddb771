"""Runs the microbatches of an accumulation step."""
