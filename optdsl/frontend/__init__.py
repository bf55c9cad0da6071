"""The compiler front end: parsing, semantic checks, inlining and shape inference."""
