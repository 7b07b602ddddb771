"""Races fsdpc against its peers. Start with `python -m benchmarks.race --help`.

The launcher (`race`, `options`, `jobs`, `link`, `report`, `plot`) decides what to measure and
starts fresh rank processes for each job. The ranks (`worker`, `rounds`, `trainers`, `peers`,
`models`, `memory`) measure it. Only plain data (`workloads`, `contenders`, `results`) crosses.
"""
