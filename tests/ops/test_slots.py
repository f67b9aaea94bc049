"""The slots of recurrent state, under any order of steps, forks, preemptions and ends."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.runtime.states import Slots


@given(st.randoms(use_true_random=False))
def test_each_sequence_finds_what_it_left(chance):
    slots, expected, stamp = Slots(4), {}, 0
    pool = slots.pool((1,), torch.int64, torch.device("cpu"))
    for _ in range(30):
        batch, firsts = {}, []
        for request in chance.sample("abcde", 2):
            own = expected.get(request)
            if not own or chance.random() < 0.1:  # it is new, or was preempted and is recomputed
                firsts.append(request)
                own = {0: None}
            elif list(own) == [0] and chance.random() < 0.5:
                own = dict.fromkeys(chance.choice([(0, 1), (1, 2)]), own[0])
            elif len(own) > 1 and chance.random() < 0.2:
                own.pop(chance.choice(list(own)))
            expected[request], batch[request] = own, list(own)
        claimed = slots.claim(batch, firsts)
        assert len(set(claimed)) == len(claimed)
        for (request, sequence), slot in zip(((r, s) for r in batch for s in batch[r]), claimed):
            assert expected[request][sequence] in (None, pool[slot].item())
            pool[slot] = expected[request][sequence] = stamp = stamp + 1
        if chance.random() < 0.2:
            slots.forget(ended := chance.choice("abcde"))
            expected.pop(ended, None)
        assert len(slots) == sum(map(len, expected.values()))
