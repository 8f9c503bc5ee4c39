"""Continuous batching: many requests at once, over the same model.py and the same kernels.

server.py      ModelServer: the engine on a thread of its own
engine.py      one step: schedule, run, choose tokens
scheduler.py   who runs in this step, and who gives up pages
pages.py       the cache's pages: free, shared, or remembered for a later prompt
runner.py      from scheduled sequences to one model call
job.py         a request, and the sequences that it is made of
beams.py       beam search
"""
