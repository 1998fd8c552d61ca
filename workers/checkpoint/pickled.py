"""Weights that torch.save wrote, such as pytorch_model.bin. Each file is converted once, so that ranks can map it."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from latentserve.kernels.folders import cache_folder
from latentserve.workers.protocol.startup import StartupError


def as_safetensors(path: Path) -> Path:
    """Convert a .bin file in a subprocess, since that needs torch. Any other file is returned as it is."""
    if path.suffix != ".bin" or not path.exists():
        return path
    stat = path.stat()
    folder = cache_folder() / "converted" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}.safetensors"
    with FileLock(f"{folder}.lock"):
        if not target.exists():
            for outdated in folder.iterdir():
                outdated.unlink()
            command = [sys.executable, "-P", "-m", __name__, str(path), str(target)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
                raise StartupError(f"{path} could not be converted to safetensors in {folder}: {reason}")
    return target


def convert(source: Path, target: Path) -> None:
    import pickle
    import zipfile

    import torch
    from safetensors.torch import save_file

    try:
        state = torch.load(source, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except pickle.UnpicklingError:
        sys.exit("it is damaged, or holds more than tensors, and a checkpoint's code is never run.")
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    seen = set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in seen else tensor).contiguous()  # safetensors shares no memory.
        seen.add(storage)
    save_file(tensors, unfinished := target.with_suffix(".unfinished"))
    unfinished.rename(target)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
