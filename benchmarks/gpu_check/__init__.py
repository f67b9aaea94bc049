"""The check that `scripts/bundle` packs for a GPU host with no network."""
