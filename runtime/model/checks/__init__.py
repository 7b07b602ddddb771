"""Notices uses of a model that sharding would make wrong, and raises for them."""
