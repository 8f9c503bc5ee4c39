"""A model as one GGUF file, for llama.cpp and Ollama. Nothing in this package is public.

gguf_file.py      from a result to the file; start here
architectures.py  our Config and our weights, as llama.cpp names and orders them
vocabulary.py     our tokenizer, as one of llama.cpp's
modelfile.py      the chat format and the sampling settings, for Ollama
"""
