"""A chat's turn: what the client asks for, and the thought, answer and tool calls of the reply.

vLLM is asked only for text. One parser reads it whether it is streamed or not, so the two agree.
"""
