"""Targets that several patches share and that moved between releases."""

#: Runs when all of an engine's configs have been made. `compat.configs.is_whole` tells that call
#: from the others that 0.6.4 makes.
ENGINE_CONFIG_MADE = {
    "0.6.2": "vllm.config.EngineConfig.__post_init__",
    "0.6.4": "vllm.config.VllmConfig.__post_init__",
}
#: For `releases=`.
SINCE_063 = ("0.6.3", "0.6.4")
_V2 = "vllm.core.block_manager_v2.BlockSpaceManagerV2"
_ONLY = "vllm.core.block_manager.SelfAttnBlockSpaceManager"


def block_manager(method: str) -> dict[str, str]:
    """A method of the v2 block manager, which became the only one."""
    return {"0.6.2": f"{_V2}.{method}", "0.6.3.post1": f"{_ONLY}.{method}"}
