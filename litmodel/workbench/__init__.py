"""For people who write kernels: check, compile and time each one on the cases of its operation.

For people who write KV caches: cache_quality.py measures them, and cache_report.py shows the result.
"""
