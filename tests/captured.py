"""Stands in for CUDA graphs on a CPU, and is as unforgiving: a replay takes nothing from the host."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_UPLOADS = {torch.tensor, torch.as_tensor, torch.Tensor.new_tensor, torch.Tensor.pin_memory}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotCapturable(AssertionError):
    pass


class Replayer:
    """Runs the recorded closure again, so whatever it took from the host goes stale, and reuses its outputs."""

    replays = 0
    most_graphs = 192

    def record(self, work):
        outputs = self.run(work)

        def replay():
            Replayer.replays += 1
            for old, new in zip(outputs, self.run(work), strict=True):
                if old is not None:
                    old.copy_(new)

        return outputs, replay

    def on_host(self, function):
        function()

    def run(self, work):
        return work()


class StrictReplayer(Replayer):
    """Also refuses what a capture would: reading from the device, an upload, or a shape that depends on data."""

    def run(self, work):
        with _NoHostReads(), _NoDataDependence():
            return work()


def outside_the_capture(function):
    """For what stands in for a kernel."""

    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return function(*args, **kwargs)

    return call


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _UPLOADS or getattr(function, "__name__", "") in _HOST_READS:
            raise NotCapturable(function)
        return function(*args, **kwargs or {})


class _NoDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _INDEXING:
            refused = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            refused = function is aten.lift_fresh.default or _DATA_DEPENDENT & set(function.tags)
        if refused:
            raise NotCapturable(function)
        return function(*args, **kwargs or {})
