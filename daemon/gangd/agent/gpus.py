"""Prints each NVIDIA GPU's model, in the order of the PCI bus.

It runs as a process of its own, because the driver's library cannot be unloaded and can hang.
"""

import sys

import pynvml

_NO_GPUS = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def main() -> None:
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError as error:
        if error.value not in _NO_GPUS:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
