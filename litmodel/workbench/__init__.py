"""For people who write kernels: check, compile and time each one on the cases of its operation.

For anyone: profile.py shows what a model ran, from timeline.py's times and work.py's counts, in profile_report.py.

For people who write KV caches: cache_quality.py measures them, and cache_report.py shows the result.
"""
