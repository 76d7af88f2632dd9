"""A stand-in for Habana's library: it computes on the CPU and enforces the vendor's contract."""
