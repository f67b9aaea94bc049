import re
import sys
from statistics import mean

import pytest

from support.process import ROOT, run


@pytest.mark.slow
def test_the_reward_of_the_grpo_example_rises():
    output = run(sys.executable, ROOT / "examples/grpo.py", "--steps", 10).stdout
    rewards = list(map(float, re.findall(r"^step \d+: reward ([\d.]+)", output, re.MULTILINE)))
    assert len(rewards) == 10
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.1
