"""The passes that insert ops. The others move or remove them."""
