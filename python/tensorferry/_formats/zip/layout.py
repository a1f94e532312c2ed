"""The fixed parts of a zip archive, as PKWARE's APPNOTE lays them out."""

from struct import Struct

LOCAL_MAGIC = b"PK\x03\x04"
CENTRAL_MAGIC = b"PK\x01\x02"
END_MAGIC = b"PK\x05\x06"
END64_MAGIC = b"PK\x06\x06"
LOCATOR_MAGIC = b"PK\x06\x07"

# magic, version needed, flags, method, time, date, CRC, stored size, size, name and extra lengths
LOCAL = Struct("<4s5H3I2H")
LOCAL_CRC_AT = 14
# As LOCAL with the writer's version after the magic; then the comment's length, the disk,
# two kinds of attributes and the local header's offset.
CENTRAL = Struct("<4s6H3I5H2I")
CENTRAL_CRC_AT = 16
# magic, two disks, two counts, the directory's size and offset, the comment's length
END = Struct("<4s4H2IH")
# magic, own size, two versions, two disks, two counts, the directory's size and offset
END64 = Struct("<4sQ2H2I4Q")
# magic, disk, END64's offset, disks
LOCATOR = Struct("<4sIQI")
# An extra field's tag and length.
EXTRA = Struct("<2H")

ZIP64_TAG = 1
PADDING_TAG = int.from_bytes(b"FB", "little")
# A field that holds its largest value defers to a 64-bit one.
MOST_16 = 0xFFFF
MOST_32 = 0xFFFFFFFF

STORED = 0
DEFLATED = 8
ENCRYPTED_FLAG = 1 << 0
DESCRIPTOR_FLAG = 1 << 3
