/* The tensorferry program: picks the subcommand, and sees that its output arrived. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include <tensorferry.h>

#include "common/commands.h"
#include "common/complain.h"
#include "common/near_miss.h"

typedef struct command {
    const char *name;
    const char *summary;
    int (*run)(int argc, char **argv);
} command;

static const command commands[] = {
    {"doctor", "check that tensorferry works in a directory, and what holds it back", doctor_main},
    {"bench", "measure read and write speed in one or more directories", bench_main},
    {"tune", "search for the settings that suit the drives best", tune_main},
    {"verify", "check the structure and checksums of checkpoints", verify_main},
    {"inspect", "list the tensors and metadata of a checkpoint", inspect_main},
    {"convert", "turn a checkpoint into safetensors, cast or resharded", convert_main},
    {0},
};

static void print_usage(FILE *out)
{
    fputs("Usage: tensorferry COMMAND [ARGUMENT...]\n"
          "       tensorferry --help | --version\n\n"
          "Move tensors between memory and storage at the device's limit.\n\n"
          "Commands:\n",
          out);
    for (const command *each = commands; each->name; each++)
        fprintf(out, "  %-8s %s\n", each->name, each->summary);
    fputs("\n'tensorferry COMMAND --help' lists a command's flags.\n", out);
}

static int refuse_unknown(const char *word)
{
    near_miss search = {.typed = word, .length = strlen(word)};
    for (const command *each = commands; each->name; each++)
        near_miss_offer(&search, each->name);
    near_miss_offer(&search, "--help");
    near_miss_offer(&search, "--version");

    const char *kind = word[0] == '-' ? "flag" : "command";
    if (search.best)
        return complain(STATUS_USAGE, "unknown %s %s; did you mean %s?", kind, word, search.best);
    return complain(STATUS_USAGE, "unknown %s %s; see 'tensorferry --help'", kind, word);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return STATUS_USAGE;
    }
    const char *word = argv[1];
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_usage(stdout);
        return STATUS_OK;
    }
    if (strcmp(word, "--version") == 0) {
        printf("tensorferry %s\n", ferry_version());
        return STATUS_OK;
    }
    for (const command *each = commands; each->name; each++)
        if (strcmp(word, each->name) == 0)
            return each->run(argc - 2, argv + 2);
    return refuse_unknown(word);
}

int main(int argc, char **argv)
{
    /* A closed pipe and a limit on file size become errors that can be named. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);

    int status = dispatch(argc, argv);
    if (status == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout)))
        return complain(STATUS_FAILED, "cannot write to standard output: %s", strerror(errno));
    return status;
}
