"""From `EngineArgs` to the first step: `stages` has the order, and `refusals` the limits."""
