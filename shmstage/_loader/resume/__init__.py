"""A loader's position as versioned plain data."""
