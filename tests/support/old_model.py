"""Remote code in the styles of its time. A test copies this file into a checkpoint."""

import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class OldConfig(PretrainedConfig):
    model_type = "old_model"

    def __init__(self, style="tuples", vocab_size=256, width=32, depth=2, **others):
        # None of the keys from which vLLM would guess the shape of a cache.
        self.style, self.vocab_size, self.width, self.depth = style, vocab_size, width, depth
        super().__init__(**{"tie_word_embeddings": False, **others})


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x, remember):
        style, attention = self.config.style, self.config._attn_implementation
        if style == "faint leak":
            x = x + 1e-6 * nn.functional.pad(x, (0, 0, 1, -1))
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        k, v = remember(k, v)
        seen = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        return x + self.out(self.attend(q, k, v, seen, attention).flatten(2))

    def attend(self, q, k, v, seen, attention):
        return nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2)


class NewBlock(Block):
    mask = None

    def attend(self, q, k, v, seen, attention):
        if attention == "eager":
            return super().attend(q, k, v, seen, attention)
        mask = (~seen).float()[None, None] * -1e9 if self.mask is None else self.mask
        return ALL_ATTENTION_FUNCTIONS[attention](self, q, k, v, mask)[0]


class OldForCausalLM(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        block = Block if config.style in ("tuples", "old methods") else NewBlock
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.places = nn.Embedding(256, config.width)
        self.blocks = nn.ModuleList(block(config) for _ in range(config.depth))
        self.lm_head = nn.Linear(config.width, config.vocab_size)

    def get_input_embeddings(self):
        return self.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def forward(
        self,
        input_ids,
        past_key_values=None,
        attention_mask=None,
        position_ids=None,
        use_cache=None,
    ):
        style, past = self.config.style, past_key_values
        if style == "old methods" and use_cache:
            past = DynamicCache() if past is None else past
            start = past.get_usable_length(input_ids.shape[1])
        else:
            start = past[0][0].shape[2] if past else 0
        if position_ids is None or style == "positions from shape":
            position_ids = torch.arange(start, start + input_ids.shape[1])[None]
        kept = []

        def remember(k, v):
            if isinstance(past, DynamicCache):
                k, v = past.update(k, v, len(kept))
            elif past:
                k, v = (torch.cat(pair, 2) for pair in zip(past[len(kept)], (k, v)))
            kept.append((k, v))
            return k, v

        x = self.embed_tokens(input_ids) + self.places(position_ids)
        for block in self.blocks:
            block.mask = attention_mask if getattr(attention_mask, "ndim", 0) == 4 else None
            x = block(x, remember)
        cache = past if isinstance(past, DynamicCache) else tuple(kept)
        return CausalLMOutputWithPast(
            logits=self.lm_head(x), past_key_values=cache if use_cache else None
        )
