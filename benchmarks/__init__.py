"""Speed and strength benchmarks. docs/performance.md gives their commands and results."""
