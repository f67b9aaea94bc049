"""Images and video, for models on the Transformers backend."""
