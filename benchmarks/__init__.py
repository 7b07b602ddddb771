"""Measures fsdpc against its peers. Start with `python -m benchmarks.race --help`.

A command (`race`, `budgets`, `wire`, `curves`) decides what to measure, and `harness` starts fresh
rank processes that measure it. `contenders` is what they run, and `reports` prints a race.
`published` runs nothing: it checks forecasts against runs that others have published.
"""
