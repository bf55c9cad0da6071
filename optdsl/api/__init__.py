"""The public classes: rules, optimizers, transforms, initializers, schedules and parameters."""
