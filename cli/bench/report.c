#include "bench/report.h"

#include <stdio.h>

#include "common/text.h"

/* The path that most bytes took. */
static const char *main_path(const figures *of)
{
    if (of->gds_bytes > of->staged_bytes && of->gds_bytes > of->cached_bytes)
        return "gds";
    if (of->zero_copy_bytes >= of->staged_bytes && of->zero_copy_bytes >= of->cached_bytes)
        return "zero_copy";
    return of->staged_bytes >= of->cached_bytes ? "staged" : "cached";
}

static const char *switch_name(ferry_switch value)
{
    if (value == FERRY_DEFAULT)
        return "auto";
    return value == FERRY_ON ? "on" : "off";
}

static void print_settings(const workload *work, const measurement *result)
{
    const ferry_engine_options *engine = &result->engine;
    for (size_t i = 0; i < work->directory_count; i++) {
        fputs("directory  ", stdout);
        text_print_visibly(stdout, work->directories[i]);
        putchar('\n');
    }
    printf("workload   %u %s x %s%s%s, %u %s, %s%s\n", work->processes,
           work->processes == 1 ? "process" : "processes", text_of_size(work->size_bytes).text,
           work->unaligned ? " unaligned" : "", work->gpu ? " of GPU memory" : "", work->loops,
           work->loops == 1 ? "loop" : "loops", work->new_files ? "new files" : "overwriting",
           work->validate ? ", validated" : "");
    printf("engine     backend %s, block-size %s, queue-depth %u, threads %u,\n", engine->backend,
           text_of_size(engine->block_size).text, engine->queue_depth, engine->threads);
    printf("           staging-bytes %s, direct %s, single-submit %s, overlap-events %s\n",
           text_of_size(engine->staging_bytes).text, switch_name(engine->direct),
           switch_name(engine->single_submit), switch_name(engine->overlap_events));
    if (result->fallback_reason[0])
        printf("fallback   %s\n", result->fallback_reason);
}

void bench_report_table(const workload *work, const measurement *result)
{
    print_settings(work, result);
    printf("\n%-9s %8s %8s %8s %10s %10s %10s  %s\n", "operation", "GB/s", "slowest", "fastest",
           "latency", "worst", "CPU s/GiB", "path");
    for (operation which = 0; which < OPERATION_COUNT; which++) {
        const figures *of = &result->operations[which];
        printf("%-9s %8.3f %8.3f %8.3f %10s %10s %10.3f  %s\n", operation_name(which),
               of->gb_per_s.median, of->gb_per_s.min, of->gb_per_s.max,
               text_of_seconds(of->latency_seconds.median).text,
               text_of_seconds(of->latency_seconds.max).text, of->cpu_seconds_per_gib,
               main_path(of));
    }
    if (!result->operations[OPERATION_READ].cold)
        puts("\nThe files stayed in memory, so the reads do not measure a drive.");
}

static void write_figures(json_writer *json, const workload *work, operation which,
                          const figures *of)
{
    json_begin_object(json, NULL);
    json_string(json, "operation", operation_name(which));
    json_number(json, "gb_per_s", of->gb_per_s.median);
    json_begin_array(json, "loop_gb_per_s");
    for (unsigned loop = 0; loop < work->loops; loop++)
        json_number(json, NULL, of->loop_gb_per_s[loop]);
    json_end_array(json);

    json_begin_object(json, "latency_seconds");
    json_number(json, "min", of->latency_seconds.min);
    json_number(json, "median", of->latency_seconds.median);
    json_number(json, "max", of->latency_seconds.max);
    json_end_object(json);
    json_number(json, "cpu_seconds_per_gib", of->cpu_seconds_per_gib);

    json_string(json, "path", main_path(of));
    json_begin_object(json, "bytes_by_path");
    json_integer(json, "zero_copy", of->zero_copy_bytes);
    json_integer(json, "staged", of->staged_bytes);
    json_integer(json, "cached", of->cached_bytes);
    json_integer(json, "gds", of->gds_bytes);
    json_end_object(json);
    if (which == OPERATION_READ)
        json_bool(json, "cold", of->cold);
    json_end_object(json);
}

static void write_engine(json_writer *json, const ferry_engine_options *engine)
{
    json_begin_object(json, "engine");
    json_string(json, "backend", engine->backend);
    json_integer(json, "block_size", engine->block_size);
    json_integer(json, "queue_depth", engine->queue_depth);
    json_integer(json, "threads", engine->threads);
    json_integer(json, "staging_bytes", engine->staging_bytes);
    if (engine->direct == FERRY_DEFAULT)
        json_null(json, "direct");
    else
        json_bool(json, "direct", engine->direct == FERRY_ON);
    json_bool(json, "single_submit", engine->single_submit == FERRY_ON);
    json_bool(json, "overlap_events", engine->overlap_events == FERRY_ON);
    json_end_object(json);
}

void bench_report_json(const workload *work, const measurement *result)
{
    json_writer json = {.out = stdout};
    json_begin_object(&json, NULL);
    json_begin_array(&json, "results");
    for (operation which = 0; which < OPERATION_COUNT; which++)
        write_figures(&json, work, which, &result->operations[which]);
    json_end_array(&json);
    workload_write_json(&json, work);
    write_engine(&json, &result->engine);
    json_string(&json, "fallback_reason", result->fallback_reason);
    json_string(&json, "version", ferry_version());
    json_end_object(&json);
}
