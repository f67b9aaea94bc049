"""Ask a small model a question, through an unmodified vLLM."""

import argparse

import vllm_hijack

from vllm import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    # swap_space=0, because vLLM's default of 4 GiB stops it on a machine with under 6.
    llm = LLM(arguments.model, max_model_len=2048, swap_space=0)
    conversation = [{"role": "user", "content": arguments.question}]
    [reply] = llm.chat(conversation, SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)

    status = vllm_hijack.status()
    states = {patch.id: patch.state for patch in status.patches}
    print(f"\nvLLM {status.release} on the profile {status.profile}")
    print(f"attention.packed_qkv: {states['attention.packed_qkv']}")
    print(f"\nQ: {arguments.question}\nA: {reply.outputs[0].text}")


if __name__ == "__main__":
    main()
