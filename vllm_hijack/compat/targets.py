"""Targets that several patches share and that moved between releases."""

_V2 = "vllm.core.block_manager_v2.BlockSpaceManagerV2"
_ONLY = "vllm.core.block_manager.SelfAttnBlockSpaceManager"


def block_manager(method: str) -> dict[str, str]:
    """A method of the v2 block manager, which became the only one."""
    return {"0.6.2": f"{_V2}.{method}", "0.6.3.post1": f"{_ONLY}.{method}"}
