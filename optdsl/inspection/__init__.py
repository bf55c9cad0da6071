"""Plans, traces and equations of a rule."""
