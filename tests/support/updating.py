"""Update a running engine's weights, as a trainer does. All of this runs in a child."""

import re

from support.causal_lms import model_of
from support.engines import PROMPTS, attempt, complete, make_llm

#: The last has four whole blocks.
FEW = [PROMPTS[1], PROMPTS[4], PROMPTS[-1]]
# LLaVA takes the output of its image encoder's last layer but one.
_UNUSED = re.compile(r"vision_model\.(encoder\.layers\.2|post_layernorm)")


def state_of(folder):
    """The state dict of transformers' model, which holds a tied head too."""
    import transformers

    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder).state_dict()


def update_by_tensor(worker, folder):
    """On any worker, as OpenRLHF does."""
    for pair in state_of(folder).items():
        worker.model_runner.model.load_weights(weights=[pair])


def wrong_ones(name, tensor):
    """Each is a name and a tensor that no model takes."""
    yield f"{name}s", tensor
    yield f"module.{name}", tensor
    for axis in range(tensor.dim()):
        if tensor.numel() > 1:
            yield name, tensor.repeat_interleave(2, axis)
        if tensor.shape[axis] > 1:
            yield name, tensor.narrow(axis, 0, 1)  # which a copy would broadcast
            yield name, tensor.narrow(axis, 0, tensor.shape[axis] - 1)
    if tensor.dim() > 1 and tensor.shape[0] != tensor.shape[-1]:
        yield name, tensor.transpose(0, -1)


def not_refused(model, state):
    """What came of each wrong tensor, unless it was an error that names it."""
    taken = []
    kept = [pair for pair in state.items() if not _UNUSED.search(pair[0])]
    for name, tensor in (wrong for pair in kept for wrong in wrong_ones(*pair)):
        try:
            model.load_weights([(name, tensor)])
            taken.append((name, list(tensor.shape), "no error"))
        except Exception as error:
            if type(error).__name__ != "UnsupportedError" or name not in str(error):
                taken.append((name, list(tensor.shape), repr(error)))
    return taken


def there_and_back(first, second, arguments):
    """Start on one checkpoint. Take the other's tensors one by one, and then the first's whole."""
    llm = make_llm(first, **{"swap_space": 0, "max_num_seqs": 4, **arguments})
    model, states = model_of(llm), (state_of(first), state_of(second))
    complete(llm, FEW[-1:], max_tokens=2)  # which fuses the layers, and fills any prefix cache
    for pair in states[1].items():
        model.load_weights(weights=[pair])
    results = {"not refused": not_refused(model, states[0])}
    results["by tensor"] = complete(llm, FEW, max_tokens=3)
    model.load_weights(states[0])
    return {**results, "whole": complete(llm, FEW, max_tokens=3)}


def each_there_and_back(cases):
    return {name: attempt(there_and_back, *case) for name, case in cases.items()}
