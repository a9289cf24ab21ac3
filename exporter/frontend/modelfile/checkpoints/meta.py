"""Gives real tensors to a model that was built on the meta device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import pretrained


def meta_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if tensor.is_meta}


def loads_plainly(model: torch.nn.Module) -> bool:
    """Whether `load_state_dict` copies each entry to the tensor of its name, with no hook in between."""
    return all(
        not module._load_state_dict_pre_hooks
        and not module._load_state_dict_post_hooks
        and type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
        for module in model.modules()
    )


def give_memory(model: torch.nn.Module, tensors: Iterable[object], saved: Mapping[int, object] = {}) -> None:
    """In place, so that tied weights stay tied and an optimizer keeps its parameters.

    A tensor takes the very memory that `saved` has for its id, if the types agree. That of a safetensors file
    is a map, which is read only as it is used.
    """
    taken = set[int]()
    recurrent = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []  # A tensor that has a weak reference cannot be swapped.
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            real: Any = saved.get(id(tensor))
            fits = (
                type(real) is torch.Tensor and real.layout is torch.strided and real.data_ptr() not in taken
            )
            if fits and (real.shape, real.stride(), real.dtype) == (
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
            ):
                taken.add(real.data_ptr())
                real = real.detach()
            else:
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
