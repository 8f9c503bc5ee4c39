"""For people who edit kernels: check, compile and bench each one on the problems that `cases/` gives it."""
