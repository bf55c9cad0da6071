"""Parameter trees: their structure, and reading and replacing their leaves."""
