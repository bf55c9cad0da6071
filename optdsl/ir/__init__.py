"""The typed dataflow graph that rules lower to, and the execution plan that backends run."""
