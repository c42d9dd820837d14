"""Lets `destroy_process_group` end a group, which it does only if nothing else refers to it.

A gloo thread that lives on may still be freeing its last tensors when Python shuts down, and that aborts the process.
"""

import weakref

import torch.distributed as dist

if dist.is_available() and not dist.is_initialized():
    # Its default arguments keep the world of the moment for good, and a first call imports it with the compiler.
    import torch.distributed.nn.functional  # noqa: F401


def read_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed is not initialised; call init_process_group first, as under torchrun")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a ProcessGroup that this process belongs to")
    return group


class WeakGroup(weakref.ref[dist.ProcessGroup]):
    """For whatever outlasts a call. torch itself holds a group until it is destroyed."""

    def __call__(self) -> dist.ProcessGroup:
        if (group := super().__call__()) is None:
            raise RuntimeError("the process group has been destroyed; call destroy_process_group after its last use")
        return group
