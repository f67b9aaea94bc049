"""Images and video for a model on the Transformers backend, by one mechanism for all of them.

transformers' class turns pixels into rows, puts them among the text's embeddings, and hands the
result to its language model. That call is the `door`. The class runs as far as the door for one
image at a time, in `tower`, and a step's rows are put in at the door. `prompt` finds their places
as a request arrives, and `steps` says which of them a step holds. `probe` checks at start-up that
all this gives the language model what transformers would give it.
"""
