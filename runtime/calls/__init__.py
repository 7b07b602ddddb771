"""Ties each call of a layer into autograd: what it saves, rebuilds, and gives as gradients."""
