#include "checkpoints/python.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/complain.h"

#define PYTHON_VARIABLE "TENSORFERRY_PYTHON"
#define REMEDY "install the package with pip, or set " PYTHON_VARIABLE " to a Python that has it"

/* It drops the current directory from the search path first, as -P does only from 3.11. */
static const char start_up[] =
    "import sys\n"
    "sys.path[:] = filter(None, sys.path)\n"
    "import runpy\n"
    "try:\n"
    "    import tensorferry\n"
    "    tensorferry.verify\n"
    "except (ImportError, AttributeError) as error:\n"
    "    sys.stderr.write('tensorferry: this needs the Python package, and %s cannot load it '\n"
    "                     '(%s); %s\\n' % (sys.executable, error, \"" REMEDY "\"))\n"
    "    sys.exit(2)\n"
    "runpy.run_module('tensorferry', run_name='__main__')\n";

/* Like the functions below, it returns only on failure. */
static void exec_in(char **arguments, const char *folder, size_t folder_length, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%.*s/%s", (int)folder_length, folder, name);
    if (length < 0 || (size_t)length >= sizeof path)
        return;
    arguments[0] = path;
    execv(path, arguments);
    arguments[0] = NULL;
}

static void exec_python_in(char **arguments, const char *folder, size_t folder_length)
{
    exec_in(arguments, folder, folder_length, "python3");
    exec_in(arguments, folder, folder_length, "python");
}

/* An environment keeps its interpreter and its programs in one folder. */
static void exec_python_beside_us(char **arguments)
{
    char *program = realpath("/proc/self/exe", NULL);
    const char *slash = program ? strrchr(program, '/') : NULL;
    if (slash)
        exec_python_in(arguments, program, (size_t)(slash - program));

    /* A repaired wheel keeps the program in PREFIX/lib/pythonX.Y/site-packages instead. */
    const char *moved = program ? strstr(program, "/tensorferry.scripts/") : NULL;
    char folder[PATH_MAX + 32];
    if (moved &&
        snprintf(folder, sizeof folder, "%.*s/../../../bin", (int)(moved - program), program) > 0)
        exec_python_in(arguments, folder, strlen(folder));
    free(program);
}

/* Relative entries are passed over: they lead into whatever folder is being checked. */
static void exec_python_on_path(char **arguments)
{
    for (const char *entry = getenv("PATH"); entry && *entry;) {
        const size_t length = strcspn(entry, ":");
        if (entry[0] == '/')
            exec_python_in(arguments, entry, length);
        entry += length + (entry[length] == ':');
    }
}

static int exec_python(char **arguments, const char *subject)
{
    char *chosen = getenv(PYTHON_VARIABLE);
    if (chosen && *chosen) {
        arguments[0] = chosen;
        execv(chosen, arguments);
        return complain(STATUS_USAGE, "cannot run %s, which " PYTHON_VARIABLE " names: %s", chosen,
                        strerror(errno));
    }
    exec_python_beside_us(arguments);
    exec_python_on_path(arguments);
    return complain(STATUS_USAGE, "%s needs Python, and none was found; " REMEDY, subject);
}

int python_take_over(const char *subject, const char *const *words, char **rest, size_t rest_count)
{
    const char *const opening[] = {NULL, "-c", start_up};
    const size_t opening_count = sizeof opening / sizeof *opening;
    size_t word_count = 0;
    while (words[word_count])
        word_count++;
    char **arguments =
        (char **)calloc(opening_count + word_count + rest_count + 1, sizeof *arguments);
    if (!arguments)
        return complain(STATUS_FAILED, "out of memory");
    memcpy((void *)arguments, (const void *)opening, sizeof opening);
    memcpy((void *)(arguments + opening_count), (const void *)words, word_count * sizeof *words);
    memcpy((void *)(arguments + opening_count + word_count), (void *)rest,
           rest_count * sizeof *rest);
    int status = exec_python(arguments, subject);
    free((void *)arguments);
    return status;
}
