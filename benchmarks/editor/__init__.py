"""The latency of `optdsl lsp`."""
