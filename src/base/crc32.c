#include "base/crc32.h"

#include <zlib.h>
#ifdef FERRY_HAS_ISAL
#include <isa-l/crc.h>
#endif

#include "tensorferry.h"

uint32_t ferry_crc32(uint32_t crc, const void *data, size_t size)
{
    if (!size)
        return crc;
#ifdef FERRY_HAS_ISAL
    return crc32_gzip_refl(crc, data, size);
#else
    return (uint32_t)crc32_z(crc, data, size);
#endif
}

uint32_t ferry_crc32_share(uint32_t piece_crc, uint64_t bytes_after)
{
    return bytes_after ? (uint32_t)crc32_combine(piece_crc, 0, (z_off_t)bytes_after) : piece_crc;
}
