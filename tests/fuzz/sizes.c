/* A size is refused, or is what floating point makes of the same text. */
#include <string.h>

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    uint64_t bytes;
    const int rc = ferry_parse_size(text, &bytes);
    if (rc == 0) {
        long double expected = strtold(text, NULL);
        for (const char *units = "kKmMgGtT"; strpbrk(text, units); units += 2)
            expected *= 1024;
        const long double slack = expected * 1e-18L;
        require(bytes <= expected + slack && expected - slack < bytes + 1.0L);
    } else {
        require(is_usage_error(rc));
    }
    free(text);
    return 0;
}
