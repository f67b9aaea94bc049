"""Load quantised weights into any class. It is built as for a plain checkpoint."""

from contextvars import ContextVar

#: Whether the model that is being built is to take quantised weights.
BUILDING = ContextVar("building", default=False)
