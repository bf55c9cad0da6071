"""Editor support for rule files."""
