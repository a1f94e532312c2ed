/* Defines what the linker's --wrap=name calls in place of name. The original is __real_name. */
#ifndef TEST_WRAP_H
#define TEST_WRAP_H

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

/* Declares an array of the variable arguments after last. Those not passed are arbitrary. */
#define TAKE_WORDS(words, count, last)                                                             \
    long words[count];                                                                             \
    va_list arguments;                                                                             \
    va_start(arguments, last);                                                                     \
    for (int i = 0; i < (count); i++)                                                              \
        (words)[i] = va_arg(arguments, long);                                                      \
    va_end(arguments)

#endif
