"""Real verl's rollout beside an FSDP actor, put together as its worker does. This runs in a child.

The actor is on the host, on the simulated GPU too, whose tensors FSDP can't shard.
"""

import gc
import os
from dataclasses import dataclass
from functools import partial
from unittest import mock

from support.engines import attempt, prompts_of
from support.skipping import skip_patches

PROMPTS, LENGTH, PAD = prompts_of(5, 20, 40, 33), 40, 0
#: verl's own defaults, but for the sizes and the dtype.
ROLLOUT = {
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1,
    "n": 1,
    "ignore_eos": True,
    "prompt_length": LENGTH,
    "response_length": 4,
    "dtype": "float32",
    "gpu_memory_utilization": 0.01,
    "enforce_eager": True,
    "free_cache_engine": True,
    "load_format": "dummy_dtensor",
    "tensor_model_parallel_size": 1,
    "max_num_batched_tokens": 256,
    "enable_chunked_prefill": True,
    "disable_log_stats": True,
}


@dataclass
class Round:
    """One sync and one rollout."""

    #: Of the tokens that were drawn, as the engine gave them, and as the actor then computed them.
    engines: list
    actors: list
    #: The actor's parameters, for a judge that has never seen vLLM.
    weights: dict
    sequences: list


def join(rank, ranks, store):
    import torch

    # The simulated GPU switches TorchScript off, and tensordict can't be imported without it.
    with mock.patch.object(torch.jit._state._enabled, "enabled", True):
        import tensordict  # noqa: F401
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.distributed.init_process_group(
        backend="gloo", init_method=f"file://{store}", rank=rank, world_size=ranks
    )


def build(folder, overrides=None, engine=None, **settings):
    """The actor, the rollout and its sharding manager. `engine` has more for verl's `LLM`."""
    import torch
    from omegaconf import OmegaConf
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from verl.third_party.vllm import LLM
    from verl.workers.rollout.vllm_rollout import vllm_rollout
    from verl.workers.sharding_manager import FSDPVLLMShardingManager

    settings = OmegaConf.create({**ROLLOUT, **settings})
    config = AutoConfig.from_pretrained(folder)
    config.update(overrides or {})
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, attn_implementation="eager")
    world, ranks = torch.distributed.get_world_size(), settings.tensor_model_parallel_size
    actor = FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), device_mesh=init_device_mesh("cpu", (world,))
    )
    # The rollout has no setting for these. 4 GiB of swap would be half a million tiny blocks.
    small = partial(LLM, swap_space=0.01, max_num_seqs=16, **engine or {})
    with mock.patch.object(vllm_rollout, "LLM", small):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        rollout = vllm_rollout.vLLMRollout(actor, settings, tokenizer, config)
    mesh = init_device_mesh("cpu", (world // ranks, ranks), mesh_dim_names=("dp", "infer_tp"))
    whole = "hf" in settings.load_format
    manager = FSDPVLLMShardingManager(actor, rollout.inference_engine, config, whole, mesh)
    return actor, rollout, manager


def batch(samples):
    import torch
    from verl import DataProto

    ids = torch.tensor([[PAD] * (LENGTH - len(prompt)) + prompt for prompt in PROMPTS])
    mask = (ids != PAD).long()
    tensors = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    return DataProto.from_dict(tensors, meta_info={"eos_token_id": 2, "do_sample": samples})


def roll_out(rollout, manager, samples, twice):
    """Each sequence, and the engine's log-probabilities of its new tokens, which verl drops."""
    engine, kept = rollout.inference_engine, []
    generate = engine.generate
    engine.generate = lambda **given: kept.append(generate(**given)) or kept[-1]
    with manager:
        for _ in range(1 + twice):
            ids = rollout.generate_sequences(batch(samples)).batch["input_ids"].tolist()
    del engine.generate
    return [row[row.index(next(filter(None, row))) :] for row in ids], kept[-1][1].tolist()


def train(folder, twice=False, **settings):
    """Three rounds, the last of them greedy. The optimiser takes a step after each."""
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel

    actor, rollout, manager = build(folder, **settings)
    optimiser, rounds = torch.optim.Adam(actor.parameters(), 0.02), []
    for samples in (True, True, False):
        sequences, engines = roll_out(rollout, manager, samples, twice)
        with FullyShardedDataParallel.summon_full_params(actor):
            weights = {name: own.detach().clone().numpy() for name, own in actor.named_parameters()}
        actors = []
        for ids in map(torch.tensor, sequences):
            table = actor(ids[None], use_cache=False).logits[0, -5:-1].log_softmax(-1)
            actors.append(table.gather(1, ids[-4:, None])[:, 0])
            (-actors[-1].sum()).backward()
        optimiser.step()
        optimiser.zero_grad()
        rounds.append(Round(engines, [own.tolist() for own in actors], weights, sequences))
    assert type(actor.config.architectures) is list  # the engine has kept its changes to itself
    return rounds


def forget_groups():
    """verl keeps the groups of a process's first engine."""
    from verl.third_party.vllm import parallel_state

    from vllm.distributed import destroy_model_parallel

    destroy_model_parallel()
    parallel_state._TP = parallel_state._PP = None


def train_each(cases, needed, *place):
    """`needed` has a case for each patch to skip. It is run with that patch and then without."""
    import vllm_hijack

    def run(folder, settings):
        result = attempt(train, folder, **settings)
        forget_groups()
        return result

    states = [own.state for own in vllm_hijack.status().patches if own.id.startswith("verl.")]
    join(*place)
    import verl.workers.sharding_manager  # noqa: F401

    gc.collect()
    gc.freeze()  # every start collects garbage several times, over all that was imported
    results = {name: run(*case) for name, case in cases.items()}
    for patch, name in needed.items():
        skip_patches(patch)
        results[patch] = run(*cases[name])
    return {**results, "states before verl": states}
