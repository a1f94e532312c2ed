/* Summaries of noisy measurements. Each sorts its values, of which there must be some. */
#ifndef CLI_COMMON_STATISTICS_H
#define CLI_COMMON_STATISTICS_H

#include <stddef.h>

typedef struct spread {
    double min, median, max;
} spread;

spread spread_of(double *values, size_t count);

typedef struct estimate {
    double value;
    double margin; /**< Half of a 95% interval. Infinite for a single value. */
} estimate;

/** The mean without the highest and lowest fifth, so that a drive's stall does not decide it. */
estimate trimmed_mean(double *values, size_t count);

#endif
