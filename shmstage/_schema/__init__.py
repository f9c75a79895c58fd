"""Dtypes, shapes and structure, and the conversion of input to them."""
