"""A seeded crowd of requests on a cache that is too small for it."""

import random

from support.engines import completions, make_llm, prompts_of, sampling

MAX_STEPS = 3000


def crowd(model, seed, several=True, **arguments):
    """Staggered arrivals, shared prefixes, forks and aborts. Returns what was completed."""
    chance = random.Random(seed)
    sizes = {"num_gpu_blocks_override": 24, "block_size": 8, "max_model_len": 96}
    engine = make_llm(model, **{**sizes, **arguments}).llm_engine
    stems, waiting, finished, aborted = prompts_of(40, 40, seed=seed), [], [], set()
    for number in range(14):
        [tail] = prompts_of(chance.choice([0, 0, 3, 8]), seed=number)
        prompt = chance.choice(stems)[: chance.choice([1, 8, 21, 32, 40])] + tail
        settings = {"max_tokens": chance.randint(1, 25)}
        if several and chance.random() < 0.4:
            settings.update(n=chance.randint(2, 3), temperature=1, seed=number)
        waiting.append((str(number), {"prompt_token_ids": prompt}, sampling(**settings)))
    requests = len(waiting)
    for _ in range(MAX_STEPS):
        while waiting and chance.random() < 0.6:
            engine.add_request(*waiting.pop())
        if chance.random() < 0.06:
            aborted.add(victim := str(chance.randrange(requests)))
            engine.abort_request(victim)
        finished += [output for output in engine.step() if output.finished]
        if not waiting and not engine.has_unfinished_requests():
            break
    assert len(aborted | {output.request_id for output in finished}) == requests, "no progress"
    assert {o.finish_reason for output in finished for o in output.outputs} == {"length"}
    blocks = engine.scheduler[0].block_manager
    assert blocks.get_num_free_gpu_blocks() == engine.cache_config.num_gpu_blocks, "blocks leaked"
    return completions(finished), engine.scheduler[0].num_cumulative_preemption
