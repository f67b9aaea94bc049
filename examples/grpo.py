"""Teach a small model to answer sums briefly, by GRPO. vLLM draws the samples, on a CPU too."""

import argparse
import random
import re

import torch
from transformers import AutoModelForCausalLM

import vllm_hijack  # noqa: F401

from vllm import LLM, SamplingParams

QUESTIONS, SAMPLES, LONGEST = 2, 8, 10


def reward(text: str, tokens: int, answer: int) -> float:
    """From 0 to 1: half for ending on the right number, and half for being short."""
    is_right = re.findall(r"\d+", text)[-1:] == [str(answer)]
    return (is_right + 1 - tokens / LONGEST) / 2


def log_probability(actor: torch.nn.Module, prompt: list[int], replies: list) -> torch.Tensor:
    """The actor's mean log-probability of the tokens of each reply."""
    padded = [[*reply, *[0] * (LONGEST - len(reply))] for reply in replies]
    ids = torch.tensor([prompt + reply for reply in padded])
    logits = actor(ids[:, :-1], logits_to_keep=LONGEST).logits
    each = logits.log_softmax(-1).gather(2, ids[:, -LONGEST:, None])[..., 0]
    lengths = torch.tensor([len(reply) for reply in replies])
    return (each * (torch.arange(LONGEST) < lengths[:, None])).sum(1) / lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    llm = LLM(
        arguments.model,
        max_model_len=128,
        swap_space=0,
        enable_prefix_caching=True,
        seed=arguments.seed,
    )
    engine_model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    actor = AutoModelForCausalLM.from_pretrained(arguments.model).float()
    optimiser = torch.optim.Adam(actor.parameters(), lr=2e-5)
    sampling, chance = SamplingParams(n=SAMPLES, max_tokens=LONGEST), random.Random(arguments.seed)

    for step in range(1, arguments.steps + 1):
        rewards: list[float] = []
        for _ in range(QUESTIONS):
            a, b = chance.randint(1, 4), chance.randint(1, 4)
            chat = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"What is {a} + {b}?"},
            ]
            [result] = llm.chat(chat, sampling, use_tqdm=False)
            group = result.outputs
            scores = torch.tensor([reward(own.text, len(own.token_ids), a + b) for own in group])
            advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
            # Each batch is used once, so GRPO's ratio of probabilities is 1, and is never clipped.
            replies = [own.token_ids for own in group]
            likelihoods = log_probability(actor, list(result.prompt_token_ids), replies)
            (-(advantages * likelihoods).mean()).backward()
            rewards += scores.tolist()
        optimiser.step()
        optimiser.zero_grad()
        engine_model.load_weights(actor.state_dict())  # which also empties the prefix cache
        print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}, as in {group[0].text!r}")


if __name__ == "__main__":
    main()
