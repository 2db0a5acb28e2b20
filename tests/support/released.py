import tarfile
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"


def unpack_saved_files(folder):
    with tarfile.open(RELEASED / "saved.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
