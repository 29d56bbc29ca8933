"""Each figure is a ratio beside a peer, taken in turns in one run. docs/benchmarks.md has them."""
