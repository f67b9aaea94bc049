"""Structured output: what a request constrains its text to, and llguidance as a backend for it."""
