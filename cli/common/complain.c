#include "common/complain.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

int complain(int status, const char *format, ...)
{
    char line[COMPLAINT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    fputs("tensorferry: ", stderr);
    text_print_visibly(stderr, line);
    fputc('\n', stderr);
    return status;
}
