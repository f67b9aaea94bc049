"""OpenAI's Responses API, without stored state. Each request is a chat's, in other words."""
