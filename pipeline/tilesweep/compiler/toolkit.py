"""Which major version of CUDA tilesweep is installed with, and what that version's packages are called."""

from importlib import metadata

DEFAULT_MAJOR = 13
OLDEST_DRIVERS = {12: 525, 13: 580}
CUDA12_INSTALL = "install tilesweep for CUDA 12, as docs/install.md shows"


def major() -> int:
    """That of cuda-bindings, which decides which NVRTC is loaded. It loads nothing itself."""
    try:
        found = int(metadata.version("cuda-bindings").partition(".")[0])
    except metadata.PackageNotFoundError:
        return DEFAULT_MAJOR
    return found if found in OLDEST_DRIVERS else DEFAULT_MAJOR


def install_command(part: str) -> str:
    """For NVIDIA's wheel of that part, such as nvrtc or runtime."""
    return f"pip install 'nvidia-cuda-{part}{'-cu12==12.9.*' if major() == 12 else '==13.0.*'}'"


def cupy_majors() -> list[int]:
    """Of the CuPy wheels that are installed. They all unpack to one folder, so two break each other."""
    return [each for each in OLDEST_DRIVERS if any(metadata.distributions(name=f"cupy-cuda{each}x"))]
