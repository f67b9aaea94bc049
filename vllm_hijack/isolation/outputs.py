"""Report each of a request's tokens once, and under the sample that it belongs to."""

from __future__ import annotations

from typing import Any


def from_seq_group(
    cls: type, seq_group: Any, use_cache: bool, *args: Any, original: Any, **kwargs: Any
) -> Any:
    sequences, idle = seq_group.seqs, []
    for index, sequence in enumerate(sequences):
        if sequence._last_output_token_ids_offset == sequence.get_output_len():
            idle.append(index)
    # Cached outputs are numbered by how likely each sample is so far, which changes as they grow.
    result = original(cls, seq_group, use_cache and len(sequences) == 1, *args, **kwargs)
    if idle and result is not None and result.request_id == seq_group.request_id:
        # A sample that has ended, or is still in its prefill, would give all its tokens as new.
        for output in (output for output in result.outputs if output.index in idle):
            output.token_ids, output.logprobs = [], output.logprobs and []
    return result
