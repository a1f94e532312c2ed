/* tune's result as one page that needs no other file, no script and no network. */
#include <math.h>
#include <string.h>

#include "base/plain_text.h"
#include "common/statistics.h"
#include "tune/chart.h"
#include "tune/report.h"

enum { PAGE_WIDTH = 900, PANEL_WIDTH = 284, HEIGHT = 220, MOST_ROUND_LABELS = 24 };

static const char head[] = TUNE_HTML_MARK
    "\n"
    "<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<title>tensorferry tune</title>\n<style>\n"
    ":root { color-scheme: light dark; --ink: #1d2430; --soft: #5b6575; --rule: #dfe3ea;\n"
    "  --paper: #fff; --tint: #f3f5f9; --defaults: #1f6fd0; --challenger: #d9660a; }\n"
    "@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b4;\n"
    "  --rule: #333b48; --paper: #151a22; --tint: #1e2530; --defaults: #66aaff;\n"
    "  --challenger: #ffa04d; } }\n"
    "body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);\n"
    "  max-width: 900px; margin: 2em auto; padding: 0 1em; }\n"
    "h1 { margin: 0; } h2 { font-size: 1.15em; margin: 1.8em 0 0; }\n"
    "p { color: var(--soft); margin: .3em 0 .8em; }\n"
    "code { color: var(--ink); white-space: pre-wrap; overflow-wrap: anywhere; }\n"
    ".verdict, pre { background: var(--tint); color: var(--ink); padding: .8em 1em;\n"
    "  border-radius: 6px; }\n"
    ".wide { overflow-x: auto; } .wide svg { min-width: 640px; }\n"
    "table { border-collapse: collapse; width: 100%; font-size: .87em; white-space: nowrap; }\n"
    "th, td { padding: .45em .5em; text-align: right; border-bottom: 1px solid var(--rule); }\n"
    "tr > :first-child { text-align: left; }\n"
    ".panels { display: grid; gap: 1em 24px; grid-template-columns: repeat(auto-fill, "
    "minmax(270px, 1fr)); }\n"
    "figure { margin: 0; } figcaption { font-weight: 600; text-align: center; }\n"
    "svg { display: block; width: 100%; } text { font-size: 12px; fill: var(--soft); }\n"
    ".dropped { text-decoration: line-through; } circle { fill: currentColor; opacity: .85; }\n"
    ".defaults { color: var(--defaults); } .challenger { color: var(--challenger); }\n"
    ".other { color: var(--soft); } circle.other { opacity: .5; }\n"
    ".rule { stroke: var(--rule); } .base, .pair { stroke: var(--soft); }\n"
    ".border { stroke: var(--soft); stroke-dasharray: 3 4; }\n"
    ".median { stroke: var(--ink); stroke-width: 2; }\n"
    "</style>\n</head>\n<body>\n<h1>tensorferry tune</h1>\n";

static const char legend[] = "<span class=\"defaults\">&#9679;&nbsp;defaults</span> &nbsp; "
                             "<span class=\"challenger\">&#9679;&nbsp;challenger</span>";

static void print_escaped(FILE *out, const char *text)
{
    while (*text) {
        size_t length = ferry_character_length(text);
        char character[8] = "";
        memcpy(character, text, length ? length : 1);
        if (strchr("&<>\"'", *text))
            fprintf(out, "&#%d;", *text);
        else
            text_print_visibly(out, character);
        text += length ? length : 1;
    }
}

static const char *class_of(const tune_record *record, const setting *tried)
{
    if (setting_equals(tried, &record->space.defaults))
        return "defaults";
    return record->has_challenger && setting_equals(tried, &record->challenger) ? "challenger"
                                                                                : "other";
}

static void draw_trial(const chart *on, const tune_record *record, const trial *which, double x)
{
    char tooltip[256];
    int used = snprintf(tooltip, sizeof tooltip, "%.3g GB/s", which->speed.overall);
    for (knob each = 0; each < KNOB_COUNT; each++)
        used += snprintf(tooltip + used, sizeof tooltip - (size_t)used, ", %s %s", knob_name(each),
                         knob_text(each, which->tried.value[each]).text);
    chart_dot(on, x, which->speed.overall, class_of(record, &which->tried), tooltip);
}

static void print_row(FILE *out, const tune_record *record, const setting *of)
{
    const char *name = class_of(record, of);
    fprintf(out, "<tr><th class=\"%s\">%s</th>", name, name);
    for (knob which = 0; which < KNOB_COUNT; which++)
        fprintf(out, "<td>%s</td>", knob_text(which, of->value[which]).text);
    const speeds speed = record_speeds(record, of);
    for (operation which = 0; which < OPERATION_COUNT; which++)
        if (isnan(speed.of[which]))
            fputs("<td>-</td>", out);
        else
            fprintf(out, "<td>%.3g GB/s</td>", speed.of[which]);
    fputs("</tr>\n", out);
}

static void print_summary(FILE *out, const tune_record *record)
{
    fputs("<p>", out);
    for (size_t i = 0; i < record->work.directory_count; i++) {
        fputs("<code>", out);
        print_escaped(out, record->work.directories[i]);
        fputs("</code><br>\n", out);
    }
    fprintf(out, "%s.</p>\n<p class=\"verdict\">%s%s</p>\n", record_effort(record).text,
            record_verdict(record).text,
            record->cold ? "" : " The files stayed in memory, so this does not measure a drive.");
    fputs("<div class=\"wide\"><table>\n<tr><td></td>", out);
    for (knob which = 0; which < KNOB_COUNT; which++)
        fprintf(out, "<th>%s</th>", knob_name(which));
    fputs("<th>read</th><th>write</th></tr>\n", out);
    print_row(out, record, &record->space.defaults);
    if (record->has_challenger)
        print_row(out, record, &record->challenger);
    fputs("</table></div>\n", out);
}

static void draw_final(FILE *out, const tune_record *record, double fastest)
{
    const trial *first = record->trials;
    while (first->stage != STAGE_FINAL)
        first++;
    const size_t rounds = record->final.rounds;
    fprintf(out,
            "<h2>The final, round by round</h2>\n<p>Reads and writes together. Only these trials "
            "decide. &nbsp; %s</p>\n<div class=\"wide\">",
            legend);
    chart on = {out, PAGE_WIDTH, HEIGHT, (double)rounds, fastest};
    chart_begin(&on, "Speed of the defaults and the challenger in each round", "GB/s");
    for (size_t round = 0; round < rounds; round++) {
        const trial *pair = first + 2 * round;
        const double x = (double)round + 0.5;
        chart_line(&on, x, pair[0].speed.overall, x, pair[1].speed.overall, "pair");
        draw_trial(&on, record, &pair[0], x);
        draw_trial(&on, record, &pair[1], x);
        char label[24];
        snprintf(label, sizeof label, "%zu", round + 1);
        if (round % (rounds / MOST_ROUND_LABELS + 1) == 0)
            chart_x_label(&on, x, label, "tick");
    }
    chart_end(&on);
    fputs("</div>\n", out);
}

static void draw_knob(FILE *out, const tune_record *record, knob which, double fastest)
{
    enum { LABELS_THAT_FIT = 5, COLUMNS = 7 };
    static double values[MOST_TRIALS];
    const axis *along = &record->space.axes[which];
    const axis *live = &record->survivors.axes[which];
    const bool is_wide = along->count > LABELS_THAT_FIT;
    fprintf(out, "<figure%s><figcaption>%s</figcaption>\n",
            is_wide ? " style=\"grid-column: 1 / -1\"" : "", knob_name(which));
    chart on = {out, is_wide ? PAGE_WIDTH : PANEL_WIDTH, HEIGHT, (double)along->count, fastest};
    chart_begin(&on, knob_name(which), "GB/s");
    for (size_t place = 0; place < along->count; place++) {
        const uint32_t value = along->values[place];
        const double x = (double)place + 0.5;
        size_t count = 0;
        for (const trial *each = record->trials; each < record->trials + record->trial_count;
             each++) {
            if (each->stage != STAGE_SURVEY || each->tried.value[which] != value)
                continue;
            draw_trial(&on, record, each, x + 0.07 * ((double)((count * 2 + 3) % COLUMNS) - 3));
            values[count++] = each->speed.overall;
        }
        if (count) {
            const double median = spread_of(values, count).median;
            chart_line(&on, x - 0.32, median, x + 0.32, median, "median");
        }
        chart_x_label(&on, x, knob_text(which, value).text,
                      axis_find(live, value) < live->count ? "tick" : "dropped");
    }
    chart_end(&on);
    fputs("</figure>\n", out);
}

static void draw_survey(FILE *out, const tune_record *record, double fastest)
{
    fputs("<h2>What each knob does</h2>\n<p>Every trial of the survey, by one knob at a time, "
          "while the others vary. A bar is a median. Values that were dropped are struck out.</p>\n"
          "<div class=\"panels\">\n",
          out);
    for (knob which = 0; which < KNOB_COUNT; which++)
        if (record->space.axes[which].count > 1)
            draw_knob(out, record, which, fastest);
    fputs("</div>\n", out);
}

static void draw_timeline(FILE *out, const tune_record *record, double fastest)
{
    fprintf(out,
            "<h2>Every trial</h2>\n<p>Dashed lines divide the survey, the heats and the final. "
            "&nbsp; %s "
            "&nbsp; <span class=\"other\">&#9679;&nbsp;others</span></p>\n<div class=\"wide\">",
            legend);
    chart on = {out, PAGE_WIDTH, HEIGHT, record->seconds, fastest};
    chart_begin(&on, "Speed of every trial, by the time that it ended", "GB/s");
    chart_x_scale(&on, "s");
    for (const trial *each = record->trials; each < record->trials + record->trial_count; each++) {
        if (each > record->trials && each->stage != each[-1].stage) {
            const double x = (each->ended_seconds + each[-1].ended_seconds) / 2;
            chart_line(&on, x, 0, x, on.y_most, "border");
        }
        draw_trial(&on, record, each, each->ended_seconds);
    }
    chart_end(&on);
    fputs("</div>\n", out);
}

void tune_report_html(FILE *out, const tune_record *record)
{
    double fastest = 0;
    for (size_t i = 0; i < record->trial_count; i++)
        fastest = fmax(fastest, record->trials[i].speed.overall);

    fputs(head, out);
    print_summary(out, record);
    if (record->final.rounds)
        draw_final(out, record, fastest);
    if (grid_size(&record->space) > 1)
        draw_survey(out, record, fastest);
    draw_timeline(out, record, fastest);

    fputs("<h2>Using it</h2>\n<p><code>tensorferry tune --save</code> stores the result for the "
          "default engine. For a DeepSpeed config:</p>\n<pre>",
          out);
    json_writer json = {.out = out};
    json_begin_object(&json, NULL);
    tune_write_aio(&json, record_chosen(record));
    json_end_object(&json);
    fprintf(out,
            "</pre>\n<p>A trial's speed is its bytes over its time: writes with their fsync, and "
            "reads from a cold cache. tensorferry %s</p>\n</body>\n</html>\n",
            ferry_version());
}
