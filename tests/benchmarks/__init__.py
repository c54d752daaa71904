"""Run with `python -m tests.benchmarks`. `docs/performance.md` has the method and the figures."""
