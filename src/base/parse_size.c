/* Sizes are parsed by hand: strtod follows the locale, and takes signs, hex and "inf". */
#include <string.h>

#include "base/error.h"

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

static bool take_letter(const char **text, char lower)
{
    bool found = **text == lower || **text == lower - 'a' + 'A';
    *text += found;
    return found;
}

/* Returns the unit as a power of two. */
static unsigned take_unit(const char **text)
{
    unsigned shift = 0;
    for (unsigned i = 0; i < 4 && !shift; i++)
        if (take_letter(text, "kmgt"[i]))
            shift = 10 * (i + 1);
    if (shift)
        take_letter(text, 'i');
    take_letter(text, 'b');
    return shift;
}

int ferry_parse_size(const char *text, uint64_t *bytes)
{
    static const char digits[] = "0123456789";
    if (!text || !bytes)
        return ferry_argument_error(-EINVAL, NULL, "a size needs text and a place for the result");

    const char *whole = skip_blanks(text);
    size_t whole_digits = strspn(whole, digits);
    const char *fraction = whole + whole_digits + (whole[whole_digits] == '.');
    size_t fraction_digits = strspn(fraction, digits);
    const char *rest = skip_blanks(fraction + fraction_digits);
    unsigned shift = take_unit(&rest);
    if (whole_digits + fraction_digits == 0 || *skip_blanks(rest))
        return ferry_argument_error(-EINVAL, NULL,
                                    "'%.80s' is not a size such as 4096, 256M or 0.25G", text);
    if (!shift && fraction_digits)
        return ferry_argument_error(-EINVAL, NULL,
                                    "'%.80s' has a fraction but no unit (K, M, G or T)", text);

    uint64_t value = 0;
    bool overflow = false;
    for (size_t i = 0; i < whole_digits; i++)
        overflow |= __builtin_mul_overflow(value, 10, &value) ||
                    __builtin_add_overflow(value, whole[i] - '0', &value);
    if (overflow || value > UINT64_MAX >> shift)
        return ferry_argument_error(-EINVAL, NULL, "'%.80s' is too large a size", text);

    /* From the last digit up, which rounds down exactly once. */
    uint64_t part = 0;
    for (size_t i = fraction_digits; i-- > 0;)
        part = (part + ((uint64_t)(fraction[i] - '0') << shift)) / 10;
    *bytes = (value << shift) + part;
    return 0;
}
