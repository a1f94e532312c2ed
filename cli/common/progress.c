#include "common/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static char shown[80];

/* A line that wraps can't be drawn over. */
static size_t widest_line(void)
{
    struct winsize window = {0};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) < 0 || window.ws_col == 0 ||
        window.ws_col > sizeof shown)
        return sizeof shown - 1;
    return window.ws_col - 1U;
}

/* Blanks instead of an escape sequence work on every kind of terminal. */
static void replace_line(const char *line)
{
    if (strcmp(line, shown) == 0)
        return;
    fprintf(stderr, "\r%*s\r%s", (int)strlen(shown), "", line);
    fflush(stderr);
    snprintf(shown, sizeof shown, "%s", line);
}

void progress_show(double fraction_done, const char *activity)
{
    static const char bar[] = "########################";
    if (!isatty(STDERR_FILENO))
        return;
    int width = (int)strlen(bar);
    char line[sizeof shown];
    snprintf(line, widest_line() + 1, "[%-*.*s] %3.0f%% %s", width, (int)(fraction_done * width),
             bar, fraction_done * 100, activity);
    replace_line(line);
}

void progress_clear(void)
{
    replace_line("");
}
