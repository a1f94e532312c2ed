/* What doctor has found, and the two forms in which it prints that on stdout. */
#ifndef CLI_DOCTOR_FINDINGS_H
#define CLI_DOCTOR_FINDINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/complain.h"

typedef enum severity {
    SEVERITY_OK,
    SEVERITY_NOTE,    /**< Nothing is wrong, but some users would want it otherwise. */
    SEVERITY_WARNING, /**< tensorferry works, more slowly or less safely than it could. */
    SEVERITY_FAILED   /**< tensorferry does not work. */
} severity;

enum { MOST_FINDINGS = 16, MOST_FACTS = 10, FACT_BYTES = 4096 };

/** A value for programs, which only the JSON shows. */
typedef struct fact {
    const char *key;
    enum { FACT_NULL, FACT_NUMBER, FACT_TEXT, FACT_BOOL } type;
    uint64_t number;
    char text[FACT_BYTES];
} fact;

typedef struct finding {
    const char *key, *title;
    severity severity;
    char summary[COMPLAINT_BYTES];
    const char *remedy; /**< Only SEVERITY_OK has none. */
    fact facts[MOST_FACTS];
    size_t fact_count;
} finding;

typedef struct findings {
    const char *directory;
    finding items[MOST_FINDINGS];
    size_t count;
} findings;

/** Start a finding, which is SEVERITY_OK until finding_judge() says otherwise. */
finding *findings_add(findings *all, const char *key, const char *title);

/** Append to the summary. */
__attribute__((format(printf, 2, 3))) void finding_say(finding *found, const char *format, ...);

/** The gravest severity stands, with its remedy. Returns found. */
finding *finding_judge(finding *found, severity level, const char *remedy);

/** UINT64_MAX, for unknown or unlimited, execs null. */
void finding_number(finding *found, const char *key, uint64_t value);
void finding_text(finding *found, const char *key, const char *value);
void finding_bool(finding *found, const char *key, bool value);

/** NULL if tensorferry works. */
const finding *findings_first_failure(const findings *all);

void findings_print_table(const findings *all);
void findings_print_json(const findings *all);

#endif
