"""State that a model's code reaches only through an import inside a function."""

last = 0
