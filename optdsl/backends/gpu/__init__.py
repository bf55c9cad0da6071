"""The `metal` and `cuda` backends: one emitter, launch planner and runner, with two dialects."""
