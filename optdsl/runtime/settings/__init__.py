"""The values that configure a rule: its arguments, its groups and its options."""
