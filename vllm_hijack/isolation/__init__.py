"""Inside the engine, keep each request's answer, failures and delays apart from the others'.

Planning imports these modules, so they import vLLM and torch only inside a function.
"""
