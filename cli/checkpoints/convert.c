/* tensorferry convert, which the Python package carries out. */
#include "checkpoints/python.h"
#include "common/commands.h"

int convert_main(int argc, char **argv)
{
    return python_take_over("convert", (const char *[]){"convert", NULL}, argv, (size_t)argc);
}
