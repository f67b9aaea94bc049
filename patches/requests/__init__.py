"""Inside the engine, what keeps one request from changing, ending or delaying another."""
