/* How the program fails: one line on stderr, and an exit status. */
#ifndef CLI_COMMON_COMPLAIN_H
#define CLI_COMMON_COMPLAIN_H

enum { STATUS_OK = 0, STATUS_FAILED = 1, STATUS_USAGE = 2 };

/* Room for the longest path and a sentence about it. */
enum { COMPLAINT_BYTES = 4096 + 512 };

/** Print one line, whatever bytes the arguments hold, and return status. */
__attribute__((format(printf, 2, 3))) int complain(int status, const char *format, ...);

#endif
