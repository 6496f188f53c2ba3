"""Listing the images of a directory, with their split and labels."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gon.data.images import SUFFIXES
from gon.utils.errors import GonError, format_items
from gon.utils.files import is_run_directory
from gon.utils.messages import log_message

SPLIT_DIRECTORIES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
SAVE_ARRAY = "and save the examples as one array with numpy.save"
UNSUPPORTED_FORMATS = {
    ".nc .nc4 .cdf": f"NetCDF; open it with xarray, {SAVE_ARRAY}",
    ".nii .nii.gz": f"NIfTI; open it with nibabel, {SAVE_ARRAY}",
    ".dcm": f"DICOM; open it with pydicom, {SAVE_ARRAY}",
    ".fits .fit": f"FITS; open it with astropy, {SAVE_ARRAY}",
    ".wav .flac .mp3 .ogg": f"audio; open it with soundfile, {SAVE_ARRAY}",
    ".h5 .hdf5": f"HDF5; open it with h5py, {SAVE_ARRAY}",
    ".mat": f"a MATLAB file; open it with scipy.io, {SAVE_ARRAY}",
    ".pt .pth .pkl": f"a pickle, which could run code; open it yourself, {SAVE_ARRAY}",
    ".xlsx .xls .ods .parquet .feather": "a binary table; save it as CSV",
    ".mp4 .mov .avi .mkv .webm": "a video; save its frames as a directory of images",
    ".cr2 .cr3 .nef .arw .dng .jxl .jp2 .exr .psd .svg": "unsupported; convert it to PNG or TIFF",
    ".zip .tar .gz .tgz .7z": "an archive; extract it",
    ".npy .npz .csv .tsv": "a whole dataset; pass that one file as the input",
}


def check_supported(path: Path) -> None:
    for suffixes, advice in UNSUPPORTED_FORMATS.items():
        if path.name.lower().endswith(tuple(suffixes.split())):
            raise GonError(f"{path} is {advice}")


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Walk `directory`, skipping hidden files, run directories and symbolic link cycles."""
    ancestors = *ancestors, directory.resolve()
    for path in directory.iterdir():
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors and not is_run_directory(path):
            yield from walk_files(path, ancestors)


def select_split(directory: Path, split: str) -> Path:
    """The subdirectory for `split` if `directory` has one for each split, or else `directory`."""
    children = {path.name.lower(): path for path in directory.glob("[!._]*/")}
    if len(children) == 1 and not (child := next(iter(children.values()))).is_symlink():
        return nested if (nested := select_split(child, split)) != child else directory
    matches = {
        key: [children[name] for name in names if name in children]
        for key, names in SPLIT_DIRECTORIES.items()
    }
    if split not in matches or not all(matches.values()):
        return directory
    log_message(f"Reading only the {split} split, {matches[split][0]}")
    return matches[split][0]


def list_image_files(directory: Path, legacy: bool = False) -> list[Path]:
    """The images in natural order. `legacy` gives the list of `Conventions.reader_version` 1."""
    if is_run_directory(directory):
        raise GonError(f"{directory} is a run directory, not data")
    images, others = list[Path](), list[Path]()
    for file in sorted(walk_files(directory), key=None if legacy else _get_natural_key):
        suffix = file.suffix.lower()
        is_image = suffix in SUFFIXES or (not suffix and _has_image_signature(file))
        (images if is_image and not (legacy and suffix in ("", ".tga")) else others).append(file)
    if not images:
        for file in others:
            check_supported(file)
        raise GonError(f"{directory} contains no images (such as PNG, JPEG, WebP or TIFF)")
    if others:
        names = format_items([file.name for file in others])
        log_message(f"Ignoring files in {directory} that are not in a supported format: {names}")
    return images


def _get_natural_key(path: Path) -> tuple:
    """Orders frame2 before frame10, by padding numbers to one width."""
    return [re.sub("[0-9]+", lambda match: match[0].zfill(32), part) for part in path.parts], path


def _has_image_signature(path: Path) -> bool:
    pattern = rb"\x89PNG|\xff\xd8\xff|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(avif|heic)"
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(12), re.DOTALL))


def get_directory_labels(names: Sequence[str]) -> list[str] | None:
    """Each file's subdirectory, without the parents that all share, as in an extracted archive."""
    parents = [name.split("/")[:-1] for name in names]
    shared = list(itertools.takewhile(lambda level: len(set(level)) == 1, zip(*parents)))
    start = min(len(shared), max(map(len, parents)) - 1)
    return ["/".join(parts[start:]) for parts in parents] if any(parents) else None
