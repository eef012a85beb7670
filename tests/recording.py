"""Records a call's operators on a CPU and replays them on the same memory,
by the rules of a CUDA graph.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Operators(TorchDispatchMode):
    """Keeps every call that computes, and the part of the step that it is in.

    Numbers are frozen as they were.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.parts, self._open = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "profiler":
            self._open.append(args[0]) if "enter" in function.name() else self._open.pop()
        elif function is aten.lift_fresh.default:
            raise RuntimeError("a tensor is made from the host's data")
        elif not function.is_view and torch.Tag.inplace_view not in function.tags:
            # Each tensor is kept as it is now, whatever later happens to its shape.
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
            self.parts.append(tuple(self._open))
        return result


def _waits(function, args):
    if function is aten.index.Tensor or function.overloadpacket in (aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)


class Recording:
    """Has the interface of `CudaGraphs`."""

    rehearsal = nullcontext

    def __init__(self):
        self.captures = 0

    def capture(self, call):
        with Operators() as operators:
            result = call()
        for function, args, *_ in operators.calls:
            if _waits(function, args):
                raise RuntimeError(f"{function} waits for the device")
        self.captures += 1

        @torch.no_grad()
        def replay():
            for function, args, kwargs, outputs in operators.calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(new, torch.ScriptObject):
                        torch.distributed.Work.unbox(new).wait()
                    elif isinstance(old, torch.Tensor) and new is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay

    def forget(self):
        pass


class Refusing(Recording):
    """Fails after the call has run, and so has changed the state."""

    def capture(self, call):
        call()
        raise RuntimeError("no capture here\nand more")
