/* A shard index is refused in one line, or puts every tensor in a file below its folder. */
#include <string.h>

#include "checkpoint/shard_index.h"
#include "fuzz.h"

static bool stays_below(const char *name)
{
    const char *last = strrchr(name, '/');
    return *name && *name != '/' && strncmp(name, "../", 3) != 0 && !strstr(name, "/../") &&
           strcmp(last ? last + 1 : name, "..") != 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = terminated_copy(data, size);
    ferry_shard_index index;
    const int rc = ferry_shard_index_parse(text, size, "input", &index);
    require(rc == 0 || is_format_error(rc));
    const ferry_listing *listings = index.listings.items;
    for (size_t i = 0; i < index.listings.count; i++) {
        const ferry_shard *shard = ferry_shard_of(&index, &listings[i]);
        require(ferry_name_map_find(&index.listings, listings[i].name) == &listings[i]);
        require(shard && shard->name.data == listings[i].shard && stays_below(shard->name.data));
        require(is_text(listings[i].name) && is_text(shard->name));
    }
    ferry_shard_index_destroy(&index);
    free(text);
    return 0;
}
