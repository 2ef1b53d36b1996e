"""Read tensors from the file format before PyTorch 1.6, without executing code.

`torch.load` rejects this format with `weights_only=True`, and the weights of LPIPS and BRISQUE
predate it. A file has five pickles (magic number, protocol version, system, the object, the storage
keys), and then the element count and the little-endian bytes of each storage.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "HalfStorage": torch.float16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
}


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the tensors and containers in the file `path`, on the CPU.

    Raises:
        pickle.UnpicklingError: If the file is truncated, or names any other class or function.
    """
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:

        def load_next_pickle() -> Any:
            return _TensorUnpickler(file, storages, path.stat().st_size).load()

        if load_next_pickle() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("the magic number is not PyTorch's")
        _, _, checkpoint, keys = (load_next_pickle() for _ in range(4))
        if set(keys) != storages.keys():
            raise pickle.UnpicklingError("the stored storages are not those of the tensors")
        for key in keys:
            storage = storages[key]
            element_count = int.from_bytes(file.read(8), "little")
            byte_count = file.readinto(storage.numpy().data)
            if (element_count, byte_count) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError(f"the storage {key} is truncated")
    return checkpoint


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of `storages`, which it allocates but does not fill."""

    def __init__(self, file: BufferedReader, storages: dict[str, Tensor], file_size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages, self._unallocated_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch.as_strided(
                    storage, size, stride, storage.storage_offset() + offset
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        if key not in self._storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise pickle.UnpicklingError("the storages are larger than the file")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        if view is None:
            return self._storages[key]
        _, offset, length = view
        return self._storages[key].narrow(0, offset, length)
