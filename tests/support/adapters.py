"""Tiny PEFT adapters, and the merged models that they must equal."""

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, model, seed=0, **config):
    """Returns the folders of the adapter and of the merged model."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS, **config})
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained(folder / "merged")
    return str(folder / "adapter"), str(folder / "merged")


def requests_for(adapters):
    """In a child: a LoRARequest for each folder, or None for None."""
    from vllm.lora.request import LoRARequest

    ids = {folder: index for index, folder in enumerate(dict.fromkeys(adapters), 1)}
    return [folder and LoRARequest(f"n{ids[folder]}", ids[folder], folder) for folder in adapters]
