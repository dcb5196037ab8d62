"""Reads arrays from .npy, .npz, safetensors and raw files. Nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from voxconv._tools.checker.check import OUTPUT_DTYPES

MAGIC = {".npy": b"\x93NUMPY", ".npz": b"PK\x03\x04"}
SAFETENSORS_DTYPES = ("F16", "BF16", "F32", "F64")
LENGTH_BYTES = 8  # Before a safetensors header.
MAX_HEADER_BYTES = 100 << 20
SHOWN_NAMES = 12

Order = Literal["C", "F"]


class Hints(NamedTuple):
    """What the command line says of one file."""

    flag: str  # Such as "input".
    shape: tuple[int, ...] | None = None
    usual_shape: tuple[int, ...] | None = None  # For a raw dump whose shape was not given.
    dtype: str | None = None
    big_endian: bool = False
    order: Order = "C"


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Order = "C"

    def check_size(self, found: int, source: str) -> None:
        needed = math.prod(self.shape) * self.dtype.itemsize
        if found != needed:
            raise ValueError(
                f"it is {'truncated' if found < needed else 'too long'}: {source} "
                f"{self.dtype.name} of shape {self.shape}, which is {needed:,} bytes, "
                f"but it has {found:,}"
            )

    def map(self, path: Path, offset: int) -> NDArray[Any]:
        """The file is not read into memory, so it may be larger than that."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        size = math.prod(self.shape) * self.dtype.itemsize
        values = np.asarray(np.memmap(path, np.uint8, "r", offset, (size,))).view(self.dtype)
        return values.reshape(self.shape, order=self.order)


def load(text: str, hints: Hints) -> NDArray[Any]:
    """`text` is a path, with ":name" after it for one array of several."""
    try:
        path, name = _split(text)
        if path.stat().st_size == 0 and path.is_file():
            raise ValueError("it is empty")
        if not path.is_file():
            raise ValueError("it is not a regular file")
        kind = _kind(path)
        if kind == "raw":
            return _raw(path, hints)
        array = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}[kind](path, name)
        if hints.shape not in (None, array.shape):
            raise ValueError(f"its shape is {array.shape}, and not {hints.shape}")
        return _as_numbers(array, hints)
    except OSError as error:
        raise ValueError(f"--{hints.flag} {text!r}: {error.strerror or error}.") from None
    except ValueError as error:
        raise ValueError(f"--{hints.flag} {text!r}: {error}.") from None


def _split(text: str) -> tuple[Path, str | None]:
    for suffix in (".npz:", ".safetensors:"):
        if (at := text.lower().find(suffix)) >= 0 and not Path(text).exists():
            return Path(text[: at + len(suffix) - 1]), text[at + len(suffix) :]
    return Path(text), None


def _kind(path: Path) -> str:
    suffix = path.suffix.lower()
    kind = suffix if suffix in (*MAGIC, ".safetensors") else "raw"
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES + 2)
    found = next((name for name, magic in MAGIC.items() if start.startswith(magic)), "raw")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if start[LENGTH_BYTES:] in (b'{"', b"{}", b"{ ", b"{\n") and length <= MAX_HEADER_BYTES:
        found = ".safetensors"
    if found == kind:
        return kind
    if found == "raw":
        raise ValueError(f"it is truncated or mislabelled: it does not start as a {kind} file does")
    if suffix in (".pt", ".pth"):
        raise ValueError(
            "PyTorch's files are pickles, which are never read. Save it as safetensors"
        )
    raise ValueError(f"it is mislabelled: it starts as a {found} file does, so name it so")


def _raw(path: Path, hints: Hints) -> NDArray[Any]:
    if hints.dtype is None:
        raise ValueError("it is taken for a raw dump, which needs --dtype")
    if (shape := hints.shape or hints.usual_shape) is None:
        raise ValueError(f"it is taken for a raw dump, which needs --{hints.flag}-shape")
    dtype = OUTPUT_DTYPES[hints.dtype].newbyteorder(">" if hints.big_endian else "<")
    stored = Stored(shape, dtype, hints.order)
    stored.check_size(path.stat().st_size, "it should hold")
    return stored.map(path, 0)


def _npy_header(file: IO[bytes], size: int) -> Stored:
    formats = np.lib.format
    try:
        first_version = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError):
        raise ValueError("its header is truncated or damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never read")
    stored = Stored(shape, dtype, "F" if fortran else "C")
    stored.check_size(size - file.tell(), "its header says")
    return stored


def _npy(path: Path, _: str | None) -> NDArray[Any]:
    with path.open("rb") as file:
        return _npy_header(file, path.stat().st_size).map(path, file.tell())


def _npz(path: Path, name: str | None) -> NDArray[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
            member = members[_choose(members, name)]
            with archive.open(member) as file:
                shape, dtype, order = _npy_header(file, member.file_size)
                return np.frombuffer(file.read(), dtype).reshape(shape, order=order)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"the archive is truncated or damaged ({error})") from None


def _safetensors(path: Path, name: str | None) -> NDArray[Any]:
    try:
        with safe_open(path, "numpy") as file:
            name = _choose(file.keys(), name)
            if (dtype := file.get_slice(name).get_dtype()) not in SAFETENSORS_DTYPES:
                raise ValueError(
                    f"it holds {dtype!r}, and not one of {', '.join(SAFETENSORS_DTYPES)}"
                )
            array: NDArray[Any] = file.get_tensor(name)
            return array
    except SafetensorError as error:
        raise ValueError(f"it is truncated or damaged ({str(error)!r})") from None


def _choose(names: Collection[str], name: str | None) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    listed = ", ".join(map(repr, list(names)[:SHOWN_NAMES])) + ", ..." * (len(names) > SHOWN_NAMES)
    wanted = "add :name to the path" if name is None else f"there is no {name!r}"
    raise ValueError(f"it holds {len(names)} arrays ({listed}); {wanted}")


def _as_numbers(array: NDArray[Any], hints: Hints) -> NDArray[Any]:
    """.npy has no bfloat16. NumPy saves it as two bare bytes, and people save its bits."""
    bare = array.dtype.kind == "V" and array.dtype.names is None and array.dtype.name != "bfloat16"
    if bare and array.itemsize == 2:
        return array.view(OUTPUT_DTYPES["bfloat16"])
    if array.dtype.kind in "iu" and array.itemsize == 2 and hints.dtype in ("float16", "bfloat16"):
        return array.view(OUTPUT_DTYPES[hints.dtype].newbyteorder(array.dtype.byteorder))
    if array.dtype.kind not in "iuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"it holds {array.dtype}, and not real numbers")
    return array
