"""Gives real tensors to a model that was built on the meta device."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from . import pretrained


def meta_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if tensor.is_meta}


def give_memory(model: torch.nn.Module, tensors: Iterable[object]) -> None:
    """In place, so that tied weights stay tied and an optimizer keeps its parameters."""
    recurrent = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []  # A tensor that has a weak reference cannot be swapped.
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            real = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, torch.nn.Parameter):
                real = torch.nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)
    for module in recurrent:
        module._init_flat_weights()


@torch.no_grad()
def compute(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Fills a tensor that no checkpoint holds, such as `inv_freq`. False if the model cannot compute it.

    This may also initialise the weights beside the tensor, so it comes before they are loaded.
    """
    give_memory(model, [tensor])
    owner, _, attribute = name.rpartition(".")
    values = []
    # The results differ if the initialisation skips the tensor, or draws it at random.
    for filler in (0, 1):
        getattr(model.get_submodule(owner), attribute).fill_(filler)
        with torch.device("cpu"):
            pretrained.initialize(model, name)
        values.append(getattr(model.get_submodule(owner), attribute).clone())
    return torch.equal(*values)
