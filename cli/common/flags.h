/* A command's flags as tables, from which come both the parsing and the help. */
#ifndef CLI_COMMON_FLAGS_H
#define CLI_COMMON_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct flag flag;

/** Store text in field. Returns NULL, or what is wrong with text. */
typedef const char *flag_setter(const flag *self, void *field, const char *text);

struct flag {
    const char *name; /**< With dashes between words. Underscores match them too. */
    /** The value's name in the help. NULL makes it a switch, and "..." at its end a list. */
    const char *placeholder;
    const char *help;
    flag_setter *set; /**< A bare switch passes "on", and its --no- form "off". */
    size_t offset;    /**< Of the field in its group's target. */
    uint64_t most;    /**< For counts and sizes, which start at 1. */
};

flag_setter flag_set_bool;  /**< The field is a bool. */
flag_setter flag_set_count; /**< The field is an unsigned. */
flag_setter flag_set_text;  /**< The field is a const char *. */
flag_setter flag_set_size;  /**< The field is a uint64_t. */

/** --json alone. The group's target is a bool. */
extern const flag json_flags[];

typedef struct flag_group {
    const char *title; /**< "" continues the group before. */
    const flag *flags; /**< Ends with a row that has no name. */
    void *target;
} flag_group;

typedef struct command_syntax {
    const char *name;
    const char *operands; /**< As the usage line shows them. */
    const char *description;
    const flag_group *groups; /**< Ends with a row that has no title. */
} command_syntax;

typedef struct command_line {
    bool helped; /**< The help was asked for and printed: there is nothing more to do. */
    char **operands;
    size_t operand_count;
} command_line;

/** Apply the flags, and gather the operands at the front of argv. Returns an exit status. */
int flags_parse(const command_syntax *syntax, int argc, char **argv, command_line *line);

#endif
