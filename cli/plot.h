/* Scatter plots as inline SVG, with a vertical axis from zero. CSS classes give the colours. */
#ifndef CLI_PLOT_H
#define CLI_PLOT_H

#include <stdio.h>

/** No text that these calls are given is escaped. */
typedef struct plot {
    FILE *out;
    double width, height; /**< In pixels. */
    double x_most, y_most;
} plot;

/** Draws the vertical axis, having raised y_most to a round figure. */
void plot_begin(plot *self, const char *description, const char *y_unit);
void plot_end(const plot *self);

/** Round figures along the bottom. */
void plot_x_scale(const plot *self, const char *unit);
void plot_x_label(const plot *self, double x, const char *label, const char *class_name);

void plot_dot(const plot *self, double x, double y, const char *class_name, const char *tooltip);
void plot_line(const plot *self, double x1, double y1, double x2, double y2,
               const char *class_name);

#endif
