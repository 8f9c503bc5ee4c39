"""Running requests: one through the plain loop of generate.py, or many at once by continuous batching.

frontend.py            the way in: makes a request of a prompt, and runs it
inputs.py              checks a prompt and its options, and tokenises it
grammar.py             JSON schemas, regular expressions and forced tool calls
logits_processors.py   what a request does to its logits: biases, penalties, a function, a grammar
fast_generate.py       what `LLM.generate` puts around the plain loop
request.py             a request's state: its prompt, its options and its output so far
server.py              ModelServer: the engine on a thread of its own
engine.py              one step: schedule, run, choose tokens
scheduler.py           who runs in this step, and who is pre-empted
block_manager.py       the pages of the KV cache, and prefix caching
paging.py              which pages a sequence needs, when layers keep a window or a budget
caches.py              what is in a KV cache, whatever kinds of layer made it
staleness.py           whether the model has changed under a cache, a recording or a stream
runner.py              from scheduled sequences to one model call
tables.py              page tables and sampling settings, which stay on the device
graphs.py              recording a decode step and replaying it
fast_decode.py         the same for the plain loop
lora_manager.py        many LoRA adapters in one batch
speculation.py         speculative decoding
beams.py               beam search
"""
