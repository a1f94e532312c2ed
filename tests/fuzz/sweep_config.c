/* tune's --sweep-config file is read, or is a usage error. */
#include "tune/sweep_config.h"
#include "common/complain.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    grid space = {0};
    const int status = sweep_config_read(file_holding(data, size).text, &space);
    require(status == STATUS_OK || status == STATUS_USAGE);
    return 0;
}
