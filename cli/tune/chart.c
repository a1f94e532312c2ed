#include "tune/chart.h"

#include <math.h>

enum { LEFT = 42, RIGHT = 16, TOP = 28, BOTTOM = 26, Y_STEPS = 5, X_STEPS = 10 };

static double across(const chart *self, double x)
{
    return LEFT + x / self->x_most * (self->width - LEFT - RIGHT);
}

static double down(const chart *self, double y)
{
    return TOP + (1 - y / self->y_most) * (self->height - TOP - BOTTOM);
}

/* 1, 2 or 5 times a power of ten, such that no more than `steps` of it cover the range. */
static double round_step(double range, int steps)
{
    const double least = range / steps, power = pow(10, floor(log10(least)));
    static const double multiples[] = {1, 2, 5};
    for (size_t i = 0; i < sizeof multiples / sizeof *multiples; i++)
        if (multiples[i] * power >= least)
            return multiples[i] * power;
    return 10 * power;
}

void chart_begin(chart *self, const char *description, const char *y_unit)
{
    const double step = round_step(self->y_most, Y_STEPS);
    const int steps = (int)ceil(self->y_most / step);
    self->y_most = steps * step;
    fprintf(self->out,
            "<svg viewBox=\"0 0 %g %g\" role=\"img\" aria-label=\"%s\">\n"
            "<text x=\"%d\" y=\"13\" text-anchor=\"end\">%s</text>\n",
            self->width, self->height, description, LEFT - 6, y_unit);
    for (int i = 0; i <= steps; i++) {
        chart_line(self, 0, i * step, self->x_most, i * step, i ? "rule" : "base");
        fprintf(self->out, "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%g</text>\n", LEFT - 6,
                down(self, i * step) + 4, i * step);
    }
}

void chart_end(const chart *self)
{
    fputs("</svg>\n", self->out);
}

void chart_x_scale(const chart *self, const char *unit)
{
    const double step = round_step(self->x_most, X_STEPS);
    for (int i = 0; i * step <= self->x_most; i++) {
        char label[48];
        snprintf(label, sizeof label, "%g %s", i * step, unit);
        chart_x_label(self, i * step, label, "tick");
    }
}

void chart_x_label(const chart *self, double x, const char *label, const char *class_name)
{
    fprintf(self->out, "<text class=\"%s\" x=\"%.1f\" y=\"%g\" text-anchor=\"middle\">%s</text>\n",
            class_name, across(self, x), self->height - 8, label);
}

void chart_dot(const chart *self, double x, double y, const char *class_name, const char *tooltip)
{
    fprintf(self->out,
            "<circle class=\"%s\" cx=\"%.1f\" cy=\"%.1f\" r=\"3.5\"><title>%s</title></circle>\n",
            class_name, across(self, x), down(self, y), tooltip);
}

void chart_line(const chart *self, double x1, double y1, double x2, double y2,
                const char *class_name)
{
    fprintf(self->out, "<line class=\"%s\" x1=\"%.1f\" y1=\"%.1f\" x2=\"%.1f\" y2=\"%.1f\"/>\n",
            class_name, across(self, x1), down(self, y1), across(self, x2), down(self, y2));
}
