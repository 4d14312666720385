"""Whether an exception comes from a damaged file or from a mistake in a program.

`native_worker` runs without the package, so this imports none of it.
"""

import re
import traceback
import zlib

# On a damaged file these raise nearly every type, so the place of an error says more than its type.
_DECODERS = re.compile(r"(av\b|gzip|highdicom|nibabel|PIL|pydicom|SimpleITK|zipfile|numpy\.lib\._?format)")
_WRONG_CALL = re.compile(r"\(\) (got|takes|missing|needs)|keyword argument|in method '|type of arguments")


def is_fault_of_file(error: Exception) -> bool:
    """True for failed input, and for what a decoder raises once it has been called in the right way."""
    if isinstance(error, OSError | EOFError | zlib.error) or _DECODERS.match(type(error).__module__):
        return True
    if _is_misuse(error):
        return False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        # Compiled PyAV leaves frames without a module, but names its functions in full.
        module = frame.f_globals.get("__name__") or frame.f_code.co_name
        if module.startswith("afpe_monai"):
            return False
        if _DECODERS.match(module):
            return True
    return False


def _is_misuse(error: Exception) -> bool:
    """Whether a name or a signature is wrong, as after a library's upgrade."""
    if isinstance(error, TypeError):
        return bool(_WRONG_CALL.search(str(error)))
    if isinstance(error, AttributeError):
        return str(error).startswith(("module ", "type object ")) or _is_missing_method(error)
    return isinstance(error, ImportError) or type(error) is NameError


def _is_missing_method(error: AttributeError) -> bool:
    """A pydicom data set looks up its elements, which are capitalised, like its methods."""
    return type(error.obj).__name__.endswith("Dataset") and (error.name or "")[:1].islower()
