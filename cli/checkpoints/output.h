/* Showing what came from a checkpoint, which may hold anything. */
#ifndef CLI_CHECKPOINTS_OUTPUT_H
#define CLI_CHECKPOINTS_OUTPUT_H

#include <stdio.h>

#include "checkpoint/quote.h"

/** Print text on one line, with escapes for all that a terminal would act on. */
void print_escaped(FILE *out, ferry_text text);

/** Print the library's latest error, and return STATUS_FAILED. */
int complain_of_last_error(void);

/** Such as "1 file" or "1,024 bytes". */
typedef struct counted {
    char text[64];
} counted;
counted count_of(uint64_t count, const char *noun);

#endif
