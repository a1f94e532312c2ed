#include "common/statistics.h"

#include <math.h>
#include <stdlib.h>

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

spread spread_of(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return (spread){.min = values[0],
                    .median = (values[(count - 1) / 2] + values[count / 2]) / 2,
                    .max = values[count - 1]};
}

/* The 97.5th percentile of Student's t. Past the table, a series is within 0.01. */
static double t_quantile(size_t degrees)
{
    static const double few[] = {INFINITY, 12.71, 4.30, 3.18, 2.78, 2.57, 2.45};
    double n = (double)degrees;
    return degrees < sizeof few / sizeof *few ? few[degrees] : 1.96 + 2.37 / n + 2.82 / (n * n);
}

/* Tukey and McLaughlin's interval: the variance is that of the values clamped, not dropped. */
estimate trimmed_mean(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    const size_t cut = count / 5, kept = count - 2 * cut;
    const double low = values[cut], high = values[count - 1 - cut];
    double sum = 0;
    for (size_t i = cut; i < count - cut; i++)
        sum += values[i];
    if (kept < 2)
        return (estimate){sum, INFINITY};

    const double clamped_mean = (sum + (double)cut * (low + high)) / (double)count;
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += pow(fmin(fmax(values[i], low), high) - clamped_mean, 2);
    return (estimate){sum / (double)kept,
                      t_quantile(kept - 1) * sqrt(squares / (double)(kept * (kept - 1)))};
}
