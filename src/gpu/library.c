#include "gpu/library.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

int ferry_library_load(const char *what, const char *soname, const ferry_symbol *symbols,
                       size_t count)
{
    void *library = dlopen(soname, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return ferry_system_error(-ENODEV, NULL, "%s is missing: %s", what, dlerror());
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address && !symbols[i].is_optional)
            return ferry_system_error(-ENODEV, NULL, "%s is too old: %s has no %s", what, soname,
                                      symbols[i].name);
        memcpy(symbols[i].pointer, &address, sizeof address);
    }
    return 0;
}
