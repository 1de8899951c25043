"""The archive of small files that the file benchmarks unpack."""

import io
import tarfile
from pathlib import Path

FILES_IN_EACH_FOLDER = 50


def write_archive(path: Path, top: str, files: int) -> None:
    """Files of 100 to 5,000 bytes, in folders below `top`."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(files):
            folder, file = divmod(number, FILES_IN_EACH_FOLDER)
            member = tarfile.TarInfo(f"{top}/folder{folder}/file{file}")
            member.size = 100 * (file + 1)
            archive.addfile(member, io.BytesIO(b"x" * member.size))
