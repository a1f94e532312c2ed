#include "checkpoints/output.h"

#include "common/complain.h"

void print_escaped(FILE *out, ferry_text text)
{
    while (text.size)
        fputs(ferry_take_escaped(&text).text, out);
}

int complain_of_last_error(void)
{
    fputs("tensorferry: ", stderr);
    print_escaped(stderr, ferry_text_of(ferry_last_error()->message));
    fputc('\n', stderr);
    return STATUS_FAILED;
}

counted count_of(uint64_t count, const char *noun)
{
    counted shown;
    snprintf(shown.text, sizeof shown.text, "%s %s%s", ferry_commas(count).text, noun,
             count == 1 ? "" : "s");
    return shown;
}
