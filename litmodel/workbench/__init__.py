"""For people who write kernels: check, compile and time each one on the cases of its operation."""
