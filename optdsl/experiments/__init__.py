"""Training runs, races, benchmarks and plots, independent of the command line."""
