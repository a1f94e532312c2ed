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

uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size)
{
    return second_size ? (uint32_t)crc32_combine(first, second, (z_off_t)second_size)
                       : first ^ second;
}
