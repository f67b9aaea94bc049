"""The OpenAI server, and what keeps one request from hurting another."""
