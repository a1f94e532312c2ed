/* The CRC-32 of zip and zlib. */
#ifndef FERRY_BASE_CRC32_H
#define FERRY_BASE_CRC32_H

#include <stdint.h>

/*
 * What a piece with this CRC adds to the CRC of a whole that has bytes_after more bytes.
 * The whole's CRC is the XOR of these over its pieces, in any order.
 */
uint32_t ferry_crc32_share(uint32_t piece_crc, uint64_t bytes_after);

#endif
