"""Images and video on their way from a request to an engine."""
