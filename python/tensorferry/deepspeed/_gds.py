"""What DeepSpeed's GDSBuilder loads."""

import contextlib

from torch import Tensor

import tensorferry

from ._async_io import aio_handle
from ._utils import require_tensor

# By address, and process-wide: DeepSpeed pins through one handle and writes through another.
_registrations: dict[int, contextlib.ExitStack] = {}


class gds_handle(aio_handle):
    """An `aio_handle` that uses CUDA tensors in place, by GPUDirect Storage where there is any."""

    def get_alignment(self) -> int:
        return 512

    def new_pinned_device_tensor(self, num_elem: int, example_tenosr: Tensor) -> Tensor:
        tensor = require_tensor(example_tenosr).new_empty(num_elem, device="cuda")
        self.pin_device_tensor(tensor)
        return tensor

    def free_pinned_device_tensor(self, tensor: Tensor) -> bool:
        return self.unpin_device_tensor(tensor)

    def pin_device_tensor(self, tensor: Tensor) -> bool:
        """Register the tensor with the GPU's driver, and keep it alive, until it is unpinned."""
        self.unpin_device_tensor(tensor)
        registration = contextlib.ExitStack()
        registration.enter_context(tensorferry.registered(tensor))
        _registrations[tensor.data_ptr()] = registration
        return True

    def unpin_device_tensor(self, tensor: Tensor) -> bool:
        registration = _registrations.pop(require_tensor(tensor).data_ptr(), None)
        if registration is not None:
            registration.close()
        return True

    def _stays_until_wait(self, source: Tensor) -> bool:
        return require_tensor(source).is_cuda or super()._stays_until_wait(source)
