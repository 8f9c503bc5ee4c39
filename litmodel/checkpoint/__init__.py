"""Hugging Face folders and Hub ids <-> our names. Nothing in this package is public."""
