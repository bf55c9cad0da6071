"""The language server. `features` is its entry point."""
