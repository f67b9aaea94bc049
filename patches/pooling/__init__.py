"""Embedders, classifiers, rerankers and reward models."""
