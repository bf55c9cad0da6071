"""What `train`, `race` and `tune` share."""
