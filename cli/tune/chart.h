/* Scatter plots as inline SVG, with a vertical axis from zero. CSS classes give the colours. */
#ifndef CLI_TUNE_CHART_H
#define CLI_TUNE_CHART_H

#include <stdio.h>

/** No text that these calls are given is escaped. */
typedef struct chart {
    FILE *out;
    double width, height; /**< In pixels. */
    double x_most, y_most;
} chart;

/** Draws the vertical axis, having raised y_most to a round figure. */
void chart_begin(chart *self, const char *description, const char *y_unit);
void chart_end(const chart *self);

/** Round figures along the bottom. */
void chart_x_scale(const chart *self, const char *unit);
void chart_x_label(const chart *self, double x, const char *label, const char *class_name);

void chart_dot(const chart *self, double x, double y, const char *class_name, const char *tooltip);
void chart_line(const chart *self, double x1, double y1, double x2, double y2,
                const char *class_name);

#endif
