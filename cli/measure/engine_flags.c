#include "measure/engine_flags.h"

#include <stdio.h>
#include <string.h>

#include <tensorferry.h>

static const char *set_knob(const flag *self, void *options, const char *text)
{
    char knob[32];
    snprintf(knob, sizeof knob, "%s", self->name);
    for (char *dash = strchr(knob, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    return ferry_engine_options_set(options, knob, text) < 0 ? ferry_last_error()->reason : NULL;
}

const flag engine_flags[] = {
    {"backend", "NAME", "uring, aio or threads; auto takes the first that works", .set = set_knob},
    {"block-size", "SIZE", "the most bytes in one device request", .set = set_knob},
    {"queue-depth", "N", "device requests that each thread keeps in flight", .set = set_knob},
    {"threads", "N", "the engine's threads", .set = set_knob},
    {"staging-bytes", "SIZE", "memory for data that cannot go straight to the device",
     .set = set_knob},
    {"direct", NULL, "insist on direct I/O; off uses the page cache", .set = set_knob},
    {"single-submit", NULL, "hand the kernel one block per call, not a batch", .set = set_knob},
    {"overlap-events", NULL, "refill the queue as blocks finish (on by default)", .set = set_knob},
    {0},
};
