#include "base/crc32.h"
#include "tensorferry.h"

uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size)
{
    return ferry_crc32_share(first, second_size) ^ second;
}
