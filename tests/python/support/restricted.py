"""Mounts that refuse things, and what a save is expected to do where it can't be atomic."""

import contextlib
import warnings

from mounts import mounted

# As mountpoint-s3 is, with and without --allow-delete.
BUCKET = "in_order,no_rename,no_truncate,no_chmod,uncached"
BUCKET_THAT_KEEPS_ALL = f"{BUCKET},no_unlink"


@contextlib.contextmanager
def restricted(program, parent, restrictions):
    """A view of `parent / "backing"`. restricted_mount.c has the restrictions."""
    (parent / "backing" / "witness").mkdir(parents=True)
    with mounted(parent / "mount", program, parent / "backing", restrictions) as folder:
        (folder / "witness").rmdir()  # Fails before any test writes, if this is another folder.
        yield folder


@contextlib.contextmanager
def in_place_warnings():
    """Gives a list, which has their messages once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "in place" in str(each.message)]
