"""File systems that a test mounts for itself. Use them only in a process of the test's own."""

import contextlib
import ctypes
import functools
import gc
import os
import shutil
import subprocess

from support import eventually, missing

NEW_MOUNT_NAMESPACE = 0x20000


def needs_root(*programs):
    if os.geteuid() != 0:
        missing("root")
    for program in programs:
        if not shutil.which(program):
            missing(program)


def needs_mounts(*programs):
    """Call it in pytest's own process. The `may_mount` fixture does, for ext4 and bindfs."""
    needs_root("mount", *programs)
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        missing("the right to mount")


@functools.cache
def _hide_mounts():
    """Only once: a mount that was copied to a second namespace would stay in the first."""
    assert ctypes.CDLL(None).unshare(NEW_MOUNT_NAMESPACE) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


@contextlib.contextmanager
def mounted(folder, *arguments):
    """Only this thread, and what it starts, sees the mount. So it can't outlive the test."""
    _hide_mounts()
    folder.mkdir()
    # A FUSE daemon would keep the namespace alive after a test that was killed.
    with subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *arguments, folder]) as mounter:
        try:
            eventually(lambda: mounter.poll() or os.path.ismount(folder))
            assert os.path.ismount(folder)
            yield folder
        finally:
            gc.collect()
            if subprocess.run(["umount", folder]).returncode:
                mounter.kill()


@contextlib.contextmanager
def formatted(parent, file_system, size_mib, sector_size=512):
    """A new file system on a sparse image. The loop device goes with the mount."""
    image, sector = parent / "image", str(sector_size)
    with open(image, "xb") as file:
        file.truncate(size_mib << 20)
    # Without these, the block size would follow from the size of the image.
    options = {"xfs": ["-s", f"size={sector}"], "btrfs": []}.get(file_system, ["-b", "4096"])
    subprocess.run([f"mkfs.{file_system}", "-q", *options, image], check=True, capture_output=True)
    try:
        with contextlib.ExitStack() as stack:
            attach = ["losetup", "--find", "--show", "--sector-size", sector, image]
            device = subprocess.check_output(attach, text=True).strip()
            try:
                folder = stack.enter_context(mounted(parent / "mount", "mount", device))
            finally:
                # While it is mounted, this only marks it to be detached at the unmount.
                subprocess.run(["losetup", "--detach", device], check=True)
            yield folder
    finally:
        image.unlink()


@contextlib.contextmanager
def two_nodes(parent, *options):
    """Two views of `parent / "backing"`, each with its own locks and caches, as two hosts have."""
    (backing := parent / "backing").mkdir(exist_ok=True)
    bindfs = ["bindfs", "-f", *options, backing]
    with mounted(parent / "node0", *bindfs) as first, mounted(parent / "node1", *bindfs) as second:
        yield first, second
