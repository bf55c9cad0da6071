"""The `optdsl` command."""
