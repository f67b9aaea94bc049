"""Load quantised weights into any class. It is built as for a plain checkpoint."""
