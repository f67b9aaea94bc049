"""Read quantised checkpoints, whatever their format, into `ops.quantised.Levels`."""
