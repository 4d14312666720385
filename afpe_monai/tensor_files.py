"""Saving tensors, and loading them without running code."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path


def save_tensors(content: Any, path: Path) -> None:
    # Through a Python file, so that a full disk is an OSError and not torch's own RuntimeError.
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # Closing the archive fails too, which hides why the write did.
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(error) from None


def load_tensors(path: Path, mmap: bool = False, verify: bool = True) -> Any:
    """What `torch.save` wrote, without running any code that the file may hold.

    `verify` checks the file's CRCs. Torch does not, and would take changed bytes for other numbers.
    """
    try:
        if verify and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(member)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(
            f"{path} is damaged, or holds more than tensors. Restore it, or train again."
        ) from error
