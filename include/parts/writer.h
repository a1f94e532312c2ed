/* Part of tensorferry.h. */

/** The ferry_crc32() of two runs of bytes, one after the other, from that of each. */
FERRY_API uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size);
