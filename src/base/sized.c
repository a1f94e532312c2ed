#include "base/sized.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"

enum { LARGEST_STRUCT = 4096 };

static int size_of(const void *theirs, const char *name, size_t *size)
{
    if (!theirs)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL", name);
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST_STRUCT)
        return ferry_argument_error(
            -EINVAL, NULL, "%s.struct_size is %zu: set it to the struct's sizeof", name, *size);
    return 0;
}

int ferry_sized_import(void *ours, size_t our_size, const void *theirs, const char *name)
{
    memset(ours, 0, our_size);
    if (theirs) {
        size_t their_size;
        int rc = size_of(theirs, name, &their_size);
        if (rc < 0)
            return rc;
        for (size_t i = our_size; i < their_size; i++)
            if (((const char *)theirs)[i])
                return ferry_argument_error(-EINVAL, NULL, "%s sets a field that version %s lacks",
                                            name, FERRY_VERSION);
        memcpy(ours, theirs, ferry_min(our_size, their_size));
    }
    memcpy(ours, &our_size, sizeof our_size);
    return 0;
}

int ferry_sized_export(void *theirs, const void *ours, size_t our_size, const char *name)
{
    size_t their_size;
    int rc = size_of(theirs, name, &their_size);
    if (rc < 0)
        return rc;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, ferry_min(our_size, their_size));
    memcpy(theirs, &their_size, sizeof their_size);
    return 0;
}
