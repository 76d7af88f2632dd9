"""What fits a wrong part. It runs only on failure."""
