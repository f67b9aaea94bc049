"""How an engine and a model are configured."""
