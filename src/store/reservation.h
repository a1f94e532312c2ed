/* Disk space that a store holds for its several users, on top of ferry_store_reserve()'s. */
#ifndef FERRY_STORE_RESERVATION_H
#define FERRY_STORE_RESERVATION_H

#include "tensorferry.h"

/* Hold this many more bytes, or fewer if it is negative. Fails as ferry_store_reserve(). */
int ferry_store_reserve_more(ferry_store *store, int64_t bytes);

#endif
