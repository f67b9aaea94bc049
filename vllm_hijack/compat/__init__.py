"""Which vLLM this is, what it needs beside it, and what differs between releases."""
