/* A settings file gives options that an engine accepts, or one line of complaint and no change. */
#include <string.h>

#include "config/options.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const ferry_engine_options untouched = {.struct_size = sizeof untouched};
    ferry_engine_options options = untouched, resolved;
    int rc = ferry_settings_read(file_holding(data, size).text, &options);
    if (rc == 0) /* Values that are each in range may still not suit each other. */
        rc = ferry_options_resolve(&options, &resolved);
    else
        require(memcmp((const char *)&options, (const char *)&untouched, sizeof options) == 0);
    require(rc == 0 || (is_usage_error(rc) && !strchr(ferry_last_error()->message, '\n')));
    return 0;
}
