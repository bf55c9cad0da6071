"""Times rules against other libraries, for `optdsl bench` and for `benchmarks/`."""
